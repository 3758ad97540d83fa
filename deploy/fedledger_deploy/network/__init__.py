"""The configuration of a production chain with one validator at each bank."""
