"""Stock web3 and eth-account, as independent references for the product's encodings."""

from fedledger_registry.identity.ethereum import Account, Web3

HTTPProvider = Web3.HTTPProvider

__all__ = ["Account", "HTTPProvider", "Web3"]
