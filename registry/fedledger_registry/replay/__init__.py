"""The ledger's rules, as pure functions from signed statements to state.

This package performs no I/O and imports no chain client, so nodes, the hub and auditors can verify
a ledger without trusting an RPC server. Start from `transition.replay` and `state.State`.
"""
