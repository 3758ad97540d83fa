"""A web3 provider over the project's HTTP client, for chains and for external signers."""

from typing import Any, cast

from fedledger_registry.errors import UnavailableError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.settings import ClientConfig
from fedledger_registry.identity.ethereum import JSONBaseProvider, RPCEndpoint, RPCResponse, Web3
from fedledger_registry.ledger.protocol import EXECUTION_REVERTED

_RESOURCE_UNAVAILABLE = -32002
_MESSAGE_LENGTH_LIMIT = 300


class RpcError(UnavailableError):
    """A server's JSON-RPC error response, with its `code`, `message` and `data`."""

    def __init__(self, server_name: str, method: str, error: Any) -> None:
        """Describe the `error` object with which `server_name` responded to `method`."""
        details = error if isinstance(error, dict) else {"message": error}
        self.message = str(details.get("message"))[:_MESSAGE_LENGTH_LIMIT]
        self.code = details.get("code")
        self.data = details.get("data")
        super().__init__(f"The {server_name} rejected {method}: {self.message.rstrip('.')}.")

    @property
    def is_transient(self) -> bool:
        """Whether the server is not ready yet, as Besu reports while it synchronizes."""
        return self.code == _RESOURCE_UNAVAILABLE

    @property
    def is_revert(self) -> bool:
        """Whether the contract reverted. Besu, Hardhat and Ganache say so only in the message."""
        return self.code == EXECUTION_REVERTED or "revert" in self.message.lower()


class RpcProvider(JSONBaseProvider):
    """A thread-safe provider with the TLS, proxy, credential and size rules of `HttpClient`.

    It raises every JSON-RPC error as `RpcError`, and never retries.
    """

    global_ccip_read_enabled = False  # A contract must not make this process fetch a URL.

    def __init__(
        self,
        url: str,
        client_config: ClientConfig | None = None,
        *,
        token: str | None = None,
        name: str = "chain",
        timeout: float = 60.0,
    ) -> None:
        """Configure the provider without connecting.

        Args:
            url: The JSON-RPC endpoint.
            client_config: The TLS and proxy settings.
            token: The server's bearer token.
            name: What error messages call the server.
            timeout: The seconds to wait for each response.
        """
        super().__init__()
        self._http = HttpClient(url, client_config, name=name, token=token, timeout=timeout)

    def __call__(self, method: str, *params: object) -> Any:
        """Return the result of `method` for `params` as plain JSON, without web3's formatters."""
        return self.make_request(RPCEndpoint(method), params)["result"]

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        """Send one request for `method` with `params`, and return its successful response.

        Raises:
            RpcError: The server responded with a JSON-RPC error.
            UnavailableError: The server cannot be reached, or its response is not JSON-RPC.
        """
        body = self.encode_rpc_request(method, params)
        content = self._http.request("POST", "", body, accept_error=self._is_rpc_error)
        response = self._parse_response(content)
        if error := response.pop("error", None):
            raise RpcError(self._http.name, method, error)
        if not response.keys() >= {"jsonrpc", "id", "result"}:
            raise UnavailableError(
                f"The {self._http.name} at {self._http.url} did not send a JSON-RPC response.",
                "Check the URL.",
            )
        return cast(RPCResponse, response)

    def get_clock_offset(self) -> float | None:
        """Return the seconds by which the local clock is ahead of the server's, if known."""
        return self._http.get_clock_offset()

    def close(self) -> None:
        """Close the pooled connections."""
        self._http.close()

    def _is_rpc_error(self, status: int, content: bytes) -> bool:
        """Return whether this is a JSON-RPC error under HTTP 400, as some signers send it."""
        return status == 400 and bool(self._parse_response(content).get("error"))

    def _parse_response(self, content: bytes) -> dict[str, Any]:
        """Return the JSON object in `content`, or an empty one if there is none."""
        try:
            response: object = self.decode_rpc_response(content)
        except ValueError, RecursionError:
            return {}
        return response if isinstance(response, dict) else {}


def create_web3(provider: JSONBaseProvider) -> Web3:
    """Return a client for `provider` without middleware, and so without ENS look-ups.

    The default middleware also adds requests to each call, and rejects QBFT's long `extraData`.
    """
    return Web3(provider, middleware=[])
