"""The client that submits statements to a chain and verifies the chain's events by replaying them.

The entry points are `client.Ledger` and `consortium.Consortium`.
"""
