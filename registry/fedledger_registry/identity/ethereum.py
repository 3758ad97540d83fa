"""The one module that imports web3 and eth-account. Import their names from here.

Both import py_ecc, which raises the recursion limit to 100,000. Deeply nested input would then
overflow the C stack instead of raising `RecursionError`, so this module restores the limit.

The imports take about a second. Code that only reads files or calls a node must not load them.
"""

import sys

from btclib_secp256k1 import keys, recovery
from eth_keys.backends.base import BaseECCBackend
from eth_keys.datatypes import PrivateKey, PublicKey, Signature

_recursion_limit = sys.getrecursionlimit()
try:
    from eth_account import Account
    from eth_account.messages import SignableMessage
    from web3 import Web3
    from web3.exceptions import BadFunctionCallOutput
    from web3.providers import JSONBaseProvider
    from web3.types import RPCEndpoint, RPCResponse, TxParams
finally:
    sys.setrecursionlimit(_recursion_limit)

__all__ = [
    "Account",
    "BadFunctionCallOutput",
    "JSONBaseProvider",
    "RPCEndpoint",
    "RPCResponse",
    "SignableMessage",
    "TxParams",
    "Web3",
    "create_private_key",
]


class _Libsecp256k1Backend(BaseECCBackend):
    """The private-key operations of eth-keys, on libsecp256k1.

    The default backend is pure Python, which is slow and does not run in constant time.
    """

    def ecdsa_sign(self, msg_hash: bytes, private_key: PrivateKey) -> Signature:
        signature, parity = recovery.sign(bytes(msg_hash), private_key.to_bytes())
        return Signature(signature + bytes([parity]), backend=self)

    def private_key_to_public_key(self, private_key: PrivateKey) -> PublicKey:
        point = keys.pubkey_from_prvkey(private_key.to_bytes(), compressed=False)
        return PublicKey(point[1:], backend=self)


def create_private_key(secret: bytes) -> PrivateKey:
    """Return `secret` as a key object that eth-account signs with through libsecp256k1.

    Never pass eth-account a key as bytes: it would use the default backend for it, even after
    `Account.set_key_backend`.
    """
    return PrivateKey(secret, backend=_Libsecp256k1Backend)
