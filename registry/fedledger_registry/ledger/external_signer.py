"""Signing through Web3Signer or any other JSON-RPC service that signs EIP-712 typed data."""

import re

from fedledger_registry.errors import IntegrityError
from fedledger_registry.http.settings import ClientConfig
from fedledger_registry.ledger.rpc import RpcProvider
from fedledger_registry.statements.signatures import is_authentic
from fedledger_registry.statements.signed import SignedStatement, UnsignedStatement

_APPROVAL_TIMEOUT = 300.0
"""The seconds to wait for a signature, which a person may have to approve."""


class ExternalSigner:
    """A signer whose key is held by another service."""

    def __init__(
        self,
        url: str,
        address: str,
        client_config: ClientConfig | None = None,
        *,
        token: str | None = None,
        method: str = "eth_signTypedData",
    ) -> None:
        """Configure the signer without connecting to it.

        Args:
            url: The service's JSON-RPC endpoint.
            address: The address of the signing key.
            client_config: The TLS and proxy settings.
            token: The service's bearer token.
            method: The JSON-RPC method. Wallets and Anvil call it `eth_signTypedData_v4`.
        """
        self.address = address.lower()
        self._method = method
        self._rpc = RpcProvider(
            url, client_config, token=token, name="signer", timeout=_APPROVAL_TIMEOUT
        )

    def sign(self, unsigned: UnsignedStatement, /) -> SignedStatement:
        """Return the statement `unsigned` with the service's signature, after verifying it.

        Raises:
            UnavailableError: The service cannot be reached, or rejects the request.
            IntegrityError: The response is not a valid signature by `address`.
        """
        result = str(self._rpc(self._method, self.address, unsigned.to_typed_data()))
        if re.fullmatch("0x[0-9a-fA-F]{130}", result):
            signature = bytes.fromhex(result[2:])
            # Signers differ on whether v starts at 0 or at 27.
            signed = SignedStatement(unsigned, signature[:64] + bytes([27 + signature[64] % 27]))
            if is_authentic(signed):
                return signed
        raise IntegrityError(
            f"The signer's response is not a signature of this statement by {self.address}.",
            "Check that it holds that key and signs EIP-712 data.",
        )
