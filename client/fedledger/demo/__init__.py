"""`fedledger demo`: runs a whole consortium on one machine, and evaluates the model it trains."""
