"""A member's client of the hub."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import Self

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import BaseModel, ValidationError

from fedledger_registry.artifacts.envelope import MAX_ENVELOPE_BYTES, Envelope
from fedledger_registry.artifacts.store import require_digest
from fedledger_registry.errors import (
    ConflictError,
    FedledgerError,
    ForbiddenError,
    IntegrityError,
    InvalidInputError,
    NotFoundError,
    UnauthenticatedError,
    UnavailableError,
)
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.settings import ClientConfig
from fedledger_registry.hub.aggregation_client import (
    AggregationClient,
    ClientConnection,
    build_round_path,
    create_delegated_client,
)
from fedledger_registry.hub.messages import (
    Challenge,
    Copies,
    Proof,
    Pull,
    SessionToken,
    Status,
    build_delegation_statement,
    build_pull_statement,
)
from fedledger_registry.identity import Identity
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.statements.kinds import Answer

_MAX_MESSAGE_BYTES = 64 << 10
_RENEWAL_FRACTION = 0.9
"""The fraction of a session's lifetime after which the client signs in again."""


class HubClient:
    """A thread-safe client that signs in on demand, and again when its session ends.

    Attributes:
        identity: The member's keys. Assign the new identity after a key rotation.
    """

    def __init__(
        self,
        url: str,
        ledger: Ledger,
        identity: Identity,
        client_config: ClientConfig | None = None,
        regional_url: str | None = None,
    ) -> None:
        """Create a client without connecting.

        Args:
            url: The URL of the consortium's hub.
            ledger: The ledger on which the client responds to challenges.
            identity: The member's keys.
            client_config: The TLS and proxy settings.
            regional_url: The URL of a regional hub, which then carries the vectors and no more.

        Raises:
            InvalidInputError: A URL is malformed, or uses plain HTTP beyond loopback.
        """
        self.identity = identity
        self._ledger = ledger
        self._http = HttpClient(url, client_config, name="hub")
        self._http.require_secure_transport()
        self._regional_http = None
        if regional_url:
            self._regional_http = HttpClient(regional_url, client_config, name="regional hub")
            self._regional_http.require_secure_transport()
        self._session_lock = threading.Lock()
        self._token = ""
        self._renew_at = 0.0

    def sign_in(self) -> None:
        """Open a session now if there is none, so that a round need not wait for a transaction."""
        self._get_session_token()

    def push(self, content: bytes, recipients: Iterable[int]) -> str:
        """Encrypt and store `content` for this member and the member ids in `recipients`.

        Returns:
            The SHA-256 of `content`.

        Raises:
            TooLargeError: `content` exceeds the size limit or the member's quota.
        """
        return self._upload(Envelope.encrypt(content, self._get_recipient_keys(recipients)))

    def pull(self, digest: str) -> bytes:
        """Return the content whose SHA-256 is `digest`, from the first copy that matches it.

        Raises:
            NotFoundError: The hub has no copy.
            ForbiddenError: This member is not a recipient.
            IntegrityError: No copy matches `digest`.
        """
        return self._process_first_valid_copy(
            digest, lambda envelope, key: envelope.decrypt(key, digest)
        )

    def share(self, digest: str, recipients: Iterable[int]) -> None:
        """Let the member ids in `recipients` pull the artifact `digest` with their current keys."""
        keys = self._get_recipient_keys(recipients)
        self._upload(
            self._process_first_valid_copy(
                digest, lambda envelope, key: envelope.add_recipients(key, keys)
            )
        )

    def delete(self, digest: str) -> None:
        """Delete this member's copy of the artifact `digest` at the hub."""
        path = f"/v1/artifacts/{require_digest(digest)}"
        self._call_with_session(lambda _: self._http.request("DELETE", path))

    def list_senders(self, digest: str) -> list[str]:
        """Return the names of the members whose copy of `digest` this member may pull.

        Raises:
            NotFoundError: The hub has no copy.
            ForbiddenError: This member is not a recipient of any copy.
        """
        path = f"/v1/artifacts/{require_digest(digest)}"
        return self._call_with_session(lambda _: self._request(Copies, "GET", path)).senders

    def get_instance_id(self) -> str:
        """Return the id that changes each time the hub starts. This needs no session."""
        return self._request(Status, "GET", "/v1/status").run

    def get_clock_offset(self) -> float | None:
        """Return the seconds by which the local clock is ahead of the hub's, if known."""
        return self._http.get_clock_offset()

    def relay(self, round_id: int, deadline: float, step: int = 0) -> AggregationClient:
        """Return a client for a round's vectors, which connects at its first exchange.

        Args:
            round_id: The round.
            deadline: The round's deadline on the ledger, as a Unix timestamp.
            step: The step number of the first exchange.
        """
        deadline += int(time.time()) - self._ledger.get_time()  # The local clock may be fast.
        if self._regional_http:
            return create_delegated_client(
                self._regional_http,
                round_id,
                deadline,
                step,
                lambda: [self.create_delegation_token(round_id)],
            )

        def connect(current_step: int, timeout: float) -> ClientConnection:
            path = build_round_path(round_id, "sum", current_step, deadline)
            return self._call_with_session(
                lambda token: ClientConnection(
                    self._http, path, [("Authorization", f"Bearer {token}")], timeout
                )
            )

        return AggregationClient(connect, deadline, step)

    def create_delegation_token(self, round_id: int) -> str:
        """Sign a token whose bearer can send this member's vectors in one round, and no more."""
        identity = self.identity
        domain = self._ledger.state.domain
        statement = build_delegation_statement(domain, identity.address, round_id)
        return f"{identity.address}.{identity.signer.sign(statement).signature.hex()}"

    def close(self) -> None:
        """Close the pooled HTTP connections."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_recipient_keys(self, recipients: Iterable[int]) -> dict[str, bytes]:
        # The sync ensures that nothing is encrypted to a replaced key or a former member.
        state = self._ledger.sync()
        member_ids = {*recipients, state.member_ids_by_address.get(self.identity.address)}
        return {
            member.name: bytes.fromhex(member.exchange_key)
            for member in state.members.values()
            if member.id in member_ids and member.is_active
        }

    def _upload(self, envelope: Envelope) -> str:
        path = f"/v1/artifacts/{envelope.digest}"
        body = envelope.to_bytes()
        self._call_with_session(
            lambda _: self._http.request("PUT", path, body, content_type="application/octet-stream")
        )
        return envelope.digest

    def _process_first_valid_copy[T](
        self, digest: str, process: Callable[[Envelope, X25519PrivateKey], T]
    ) -> T:
        senders = self.list_senders(digest)
        member = self._ledger.state.find_member_by_address(self.identity.address)
        last_error: FedledgerError = NotFoundError(f"The hub holds no artifact {digest}.")
        # This member's own copy comes first, so that sharing again keeps its earlier recipients.
        for sender in sorted(senders, key=lambda name: member is None or name != member.name):
            try:
                envelope = self._download(digest, sender)
                return process(envelope, envelope.find_private_key(self.identity.exchange_keys))
            except (ForbiddenError, IntegrityError, InvalidInputError, NotFoundError) as error:
                last_error = error
        raise last_error

    def _download(self, digest: str, sender: str) -> Envelope:
        def request_copy(token: str) -> bytes:
            identity = self.identity
            domain = self._ledger.state.domain
            statement = build_pull_statement(domain, identity.address, token, digest, sender)
            pull = Pull(sender=sender, signature=identity.signer.sign(statement).signature.hex())
            body = pull.model_dump_json().encode()
            return self._http.request(
                "POST", f"/v1/pulls/{digest}", body, max_response_bytes=MAX_ENVELOPE_BYTES
            )

        envelope = Envelope.from_bytes(self._call_with_session(request_copy))
        if envelope.digest != digest:
            raise IntegrityError(f"The hub sent the artifact {envelope.digest}, not {digest}.")
        return envelope

    def _call_with_session[T](self, function: Callable[[str], T]) -> T:
        """Call `function` with the session token, and once more with a new one if it has ended."""
        token = self._get_session_token()
        try:
            return function(token)
        except UnauthenticatedError:
            return function(self._get_session_token(rejected_token=token))

    def _get_session_token(self, rejected_token: str | None = None) -> str:
        """Return the session token, signing in if it is `rejected_token` or about to expire."""
        with self._session_lock:
            if self._token == rejected_token or time.monotonic() >= self._renew_at:
                try:
                    session = self._open_session()
                except UnauthenticatedError:  # A restart of the hub invalidates its challenges.
                    session = self._open_session()
                self._token = session.token
                self._renew_at = time.monotonic() + _RENEWAL_FRACTION * session.lifetime_seconds
                self._http.set_token(session.token)
            return self._token

    def _open_session(self) -> SessionToken:
        identity = self.identity
        secret = secrets.token_bytes(32)
        issued = self._request(Challenge, "POST", "/v1/challenges")
        if issued.consortium != self._ledger.state.domain.consortium:
            raise ConflictError(
                f"The hub at {self._http.url} serves another consortium.", "Check its address."
            )
        self._ledger.submit(
            identity.signer, Answer.from_challenge(bytes.fromhex(issued.challenge), secret)
        )
        proof = Proof(address=identity.address, challenge=issued.challenge, secret=secret.hex())
        return self._request(SessionToken, "POST", "/v1/sessions", proof.model_dump_json().encode())

    def _request[M: BaseModel](
        self, response_model: type[M], method: str, path: str, body: bytes | None = None
    ) -> M:
        content = self._http.request(method, path, body, max_response_bytes=_MAX_MESSAGE_BYTES)
        try:
            return response_model.model_validate_json(content)
        except ValidationError as error:
            raise UnavailableError(
                f"{self._http.url} does not respond as a Fedledger hub.", "Check the address."
            ) from error
