"""The statements that members sign: their types, their encoding and their EIP-712 hashes."""
