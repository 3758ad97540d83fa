"""The contracts' rules in Python. Each module makes its contract's checks in the same order."""
