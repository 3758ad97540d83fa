"""Verifying a statement's signature.

It calls libsecp256k1 directly, so that `fedledger verify` need not import eth-account.
"""

from btclib_secp256k1 import recovery

from fedledger_registry.statements.signed import SignedStatement
from fedledger_registry.statements.values import keccak

_HALF_CURVE_ORDER = 0x7FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF5D576E7357A4501DDFE92F46681B20A0


def is_authentic(signed: SignedStatement) -> bool:
    """Return whether `signed` has its signer's signature, in the form that the contract accepts."""
    signature = signed.signature
    if len(signature) != 65 or signature[64] not in (27, 28):
        return False
    if int.from_bytes(signature[32:64]) > _HALF_CURVE_ORDER:
        return False
    parity = signature[64] - 27
    try:
        point = recovery.recover(signed.payload.digest, signature[:64], parity, compressed=False)
    except ValueError:
        return False
    return derive_address(point[1:]) == signed.payload.signer


def derive_address(public_key: bytes) -> str:
    """Return the lower-case address of `public_key`, given as its 64 bytes of coordinates."""
    return "0x" + keccak(public_key)[12:].hex()
