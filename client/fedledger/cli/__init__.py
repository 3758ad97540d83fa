"""The `fedledger` command line.

Heavy libraries are imported inside the commands that need them, so that the others start quickly.
Every command, option and argument states its name, so renaming an identifier does not affect users.
"""
