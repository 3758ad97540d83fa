"""The embedded chain's JSON-RPC server, which accepts only reads and signed transactions."""

import asyncio
import hmac
import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastapi import FastAPI, Request, Response

from fedledger_deploy.chain import history
from fedledger_deploy.chain.anvil import METHOD_NOT_FOUND, RpcRejectionError
from fedledger_deploy.chain.durable import DurableChain
from fedledger_deploy.storage.chain_directory import TOKEN_FILE, ChainDirectory
from fedledger_deploy.storage.chain_snapshot import RpcObject, SnapshotError
from fedledger_registry.errors import (
    IntegrityError,
    InvalidInputError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
)
from fedledger_registry.http.app import create_app
from fedledger_registry.http.rate_limiter import RateLimiter, get_client_address
from fedledger_registry.http.server import serve
from fedledger_registry.http.settings import ServerConfig
from fedledger_registry.ledger.protocol import GATEWAY_CLIENT_VERSION
from fedledger_registry.nesting import check_json_depth

MAX_CALLS = 100
"""The limit on the calls in one JSON-RPC batch."""

CALLS_A_MINUTE = 120_000
"""The rate limit for each client address. Every call in a batch counts."""

MAX_BATCH_ANSWER_BYTES = 32 << 20
"""A batch is rejected once its responses exceed this size."""

_MAX_LONG_POLL_TIMEOUT = 30.0
_READ_METHODS = frozenset(
    {
        *("eth_chainId", "net_version", "eth_blockNumber", "eth_syncing"),
        *("eth_gasPrice", "eth_feeHistory", "eth_estimateGas"),
        *("eth_call", "eth_getCode", "eth_getBalance", "eth_getStorageAt", "eth_getLogs"),
        *("eth_getBlockByNumber", "eth_getBlockByHash", "eth_getTransactionCount"),
        *("eth_getTransactionByHash", "eth_getTransactionReceipt"),
    }
)
_HEX_PATTERN = re.compile("0x[0-9a-fA-F]+")


def run_chain(
    directory: Path,
    server_config: ServerConfig,
    *,
    max_ledgers: int = 1,
    parent: int | None = None,
    stop: threading.Event | None = None,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """Serve the embedded chain until it is stopped.

    Args:
        directory: The chain's data directory, which also holds the bearer token.
        server_config: The server's address and TLS settings.
        max_ledgers: The maximum number of contracts. Without a limit, anyone with the token could
            deploy a ledger of their own and fill the disk with its statements.
        parent: The id of a process whose exit stops the chain.
        stop: Setting this event stops the chain.
        on_ready: Called with the server's URL once it accepts requests.

    Raises:
        UnavailableError: Anvil exited, or the journal could not be written.
        FedledgerError: The chain cannot be opened. See `DurableChain`.
    """
    stop = stop or threading.Event()
    with DurableChain(directory, max_ledgers) as chain:
        app = _Gateway(chain, ChainDirectory(directory).ensure_token(), stop).build_app()
        serve(app, server_config, "chain", parent=parent, stop=stop, on_ready=on_ready)
        if not chain.is_running:
            raise UnavailableError(
                "The chain has stopped: Anvil exited, or the journal could not be written.",
                "Check the disk and start the chain again. No acknowledged transaction is lost.",
            )


class _Gateway:
    """Authenticates, rate-limits and dispatches JSON-RPC requests, on the event loop's thread."""

    def __init__(self, chain: DurableChain, token: str, stop: threading.Event) -> None:
        self._chain = chain
        self._stop = stop
        self._expected_authorization = f"Bearer {token}".encode()
        self._next_block_mined = asyncio.Event()
        self._rate_limiter = RateLimiter.per_minute(CALLS_A_MINUTE, "calls for each address")

    def build_app(self) -> FastAPI:
        """Return the application, whose only route is `POST /`."""
        app = create_app("Fedledger chain")
        app.add_route("/", self._handle_request, methods=["POST"])
        return app

    async def _handle_request(self, request: Request) -> Response:
        authorization = request.headers.get("authorization", "").encode("latin-1")
        if not hmac.compare_digest(authorization, self._expected_authorization):
            raise UnauthenticatedError(
                "The chain needs its token.",
                f"It is in the file `{TOKEN_FILE}` in the chain's directory.",
            )
        client_address = get_client_address(request)
        self._rate_limiter.consume(client_address)
        body = await request.body()
        check_json_depth(body, "The request's body")
        try:
            payload = json.loads(body.decode())
        except ValueError:
            raise InvalidInputError("The request is not JSON.") from None
        if isinstance(payload, list):
            content = await self._handle_batch(payload, client_address)
        else:
            content = json.dumps(await self._handle_call(payload))
        return Response(content, media_type="application/json")

    async def _handle_batch(self, calls: list[object], client_address: str) -> str:
        if len(calls) > MAX_CALLS:
            raise TooLargeError(f"A batch takes at most {MAX_CALLS} calls, not {len(calls):,}.")
        for _ in calls[1:]:  # The first call was counted with the request.
            self._rate_limiter.consume(client_address)
        responses: list[str] = []
        for call in calls:
            if sum(map(len, responses)) > MAX_BATCH_ANSWER_BYTES:
                raise TooLargeError(
                    f"The batch's responses exceed {MAX_BATCH_ANSWER_BYTES:,} bytes.",
                    "Split the batch.",
                )
            responses.append(json.dumps(await self._handle_call(call)))
            await asyncio.sleep(0)  # Yield to the event loop, so that other clients are served.
        return f"[{','.join(responses)}]"

    async def _handle_call(self, call: object) -> dict[str, object]:
        fields = call if isinstance(call, dict) else {}
        response = {"jsonrpc": "2.0", "id": fields.get("id")}
        try:
            result = await self._dispatch_with_rebuild(fields.get("method"), fields.get("params"))
        except RpcRejectionError as rejection:
            return response | {"error": rejection.error}
        except UnavailableError, IntegrityError:
            self._stop.set()
            raise
        return response | {"result": result}

    async def _dispatch_with_rebuild(self, method: object, params: object) -> object:
        try:
            return await self._dispatch(method, params)
        except SnapshotError:  # Only reads raise it, so the call is safe to repeat.
            self._chain.rebuild_snapshot()
            return await self._dispatch(method, params)

    async def _dispatch(self, method: object, params: object) -> object:
        match method, params or []:
            case "fedledger_follow", [str(contract), int(after_block), int() | float() as timeout]:
                if after_block == self._chain.block_number and timeout > 0:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min(timeout, _MAX_LONG_POLL_TIMEOUT)):
                            await self._next_block_mined.wait()
                return history.get_statement_page(self._chain, contract, after_block)
            case "eth_sendRawTransactionSync", [str(raw)] if _HEX_PATTERN.fullmatch(raw):
                return self._submit_transaction(raw)
            case "eth_sendRawTransaction", [str(raw)] if _HEX_PATTERN.fullmatch(raw):
                return self._submit_transaction(raw)["transactionHash"]
            case "eth_estimateGas", [dict(transaction)] | [dict(transaction), "latest" | "pending"]:
                return self._chain.estimate_gas(transaction)
            case "eth_maxPriorityFeePerGas", []:
                return "0x0"  # Anvil suggests 1 gwei, but no account on this chain has funds.
            case "web3_clientVersion", []:
                return GATEWAY_CLIENT_VERSION
            case str(name), list(values) if name in _READ_METHODS:
                return history.execute_read(self._chain, name, values)
        raise RpcRejectionError(METHOD_NOT_FOUND, "only reads and signed transactions are accepted")

    def _submit_transaction(self, raw_transaction: str) -> RpcObject:
        receipt = self._chain.submit_transaction(raw_transaction)
        self._next_block_mined.set()
        self._next_block_mined = asyncio.Event()
        return receipt
