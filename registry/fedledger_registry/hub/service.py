"""The hub's ledger state, and the authentication of members against it."""

import asyncio
import logging
import math
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from fedledger_registry.artifacts.store import ArtifactStore
from fedledger_registry.errors import ForbiddenError, UnauthenticatedError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.rate_limiter import RateLimiter
from fedledger_registry.hub.connections import WebSocketLimiter
from fedledger_registry.hub.messages import MAX_DELEGATION_TOKENS, Proof, build_delegation_statement
from fedledger_registry.hub.rounds import RoundConnectionManager
from fedledger_registry.hub.sessions import ChallengeIssuer, Session, SessionStore
from fedledger_registry.hub.transfers import TransferLimiter
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.replay.entries import Member
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import Answer
from fedledger_registry.statements.signatures import is_authentic
from fedledger_registry.statements.signed import SignedStatement
from fedledger_registry.storage.aggregate_log import AggregateLogDirectory

if TYPE_CHECKING:
    from fedledger_registry.ldap.client import LdapClient

MEMBER_REQUESTS_PER_MINUTE = 12_000
ANONYMOUS_REQUESTS_PER_MINUTE = 3_000

_WATCH_INTERVAL_SECONDS = 0.5
_LAG_TIMEOUT_SECONDS = 2.0
_LAG_POLL_INTERVAL_SECONDS = 0.2
_DELEGATION_TOKEN = re.compile(r"(?P<address>0x[0-9a-f]{40})\.(?P<signature>[0-9a-f]{130})")
_log = logging.getLogger(__name__)


class HubService:
    """The state that the hub's routes share.

    The ledger is read before each request, and twice a second while a round is open.

    Attributes:
        instance_id: A random id that distinguishes this run of the hub from every other.
        state: The ledger state at the latest read.
    """

    def __init__(
        self,
        ledger: Ledger,
        store: ArtifactStore | None,
        ldap: LdapClient | None = None,
        upstream: HttpClient | None = None,
        aggregate_logs: AggregateLogDirectory | None = None,
    ) -> None:
        """Create the service.

        Args:
            ledger: The consortium's ledger, which the hub only reads.
            store: The artifact store. A regional hub has none.
            ldap: An LDAP directory that must list the key of each member that authenticates.
            upstream: For a regional hub, the hub to which partial sums are forwarded.
            aggregate_logs: Where the totals of open rounds are stored.
        """
        self.instance_id = secrets.token_hex(32)
        self.state: State = ledger.state
        self.store = store
        self.challenges = ChallengeIssuer()
        self.sessions = SessionStore()
        self.rounds = RoundConnectionManager(upstream, aggregate_logs)
        self.transfers = TransferLimiter()
        self.websocket_limiter = WebSocketLimiter()
        self.anonymous_limiter = RateLimiter.per_minute(
            ANONYMOUS_REQUESTS_PER_MINUTE, "requests without a session"
        )
        self._member_limiter = RateLimiter.per_minute(
            MEMBER_REQUESTS_PER_MINUTE, "requests from one member"
        )
        self._ledger = ledger
        self._ldap = ldap
        self._refresh_lock = asyncio.Lock()
        self._last_refresh_start = 0.0

    async def refresh(self) -> State:
        """Return the ledger state as of this call or later. Concurrent callers share one read."""
        called_at = time.monotonic()
        async with self._refresh_lock:
            if self._last_refresh_start <= called_at:
                started_at = time.monotonic()
                self.state = await asyncio.to_thread(self._ledger.sync)
                self._last_refresh_start = started_at
                self.sessions.on_ledger_update(self.state)
                self.rounds.on_ledger_update(self.state)
        return self.state

    async def wait_for_state(self, condition: Callable[[State], bool]) -> State:
        """Poll the ledger briefly until `condition` holds, and return the state even if it fails.

        A member's RPC server may be ahead of the hub's.
        """
        deadline = time.monotonic() + _LAG_TIMEOUT_SECONDS
        while not condition(self.state) and time.monotonic() < deadline:
            await asyncio.sleep(_LAG_POLL_INTERVAL_SECONDS)
            await self.refresh()
        return self.state

    async def watch_ledger(self) -> None:
        """Refresh the state periodically while a round is open, until the task is cancelled."""
        is_failing = False
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)
            if not self.rounds.has_open_rounds:
                continue
            try:
                await self.refresh()
                is_failing = False
            except Exception as error:  # Deadlines must be enforced after any kind of failure.
                if not is_failing:
                    _log.warning("The ledger cannot be read; open rounds continue. %s", error)
                is_failing = True
                self.rounds.on_ledger_update(self.state)

    async def sign_in(self, proof: Proof) -> str:
        """Verify `proof` against the ledger, and return the token of a new session.

        Raises:
            UnauthenticatedError: The challenge is invalid, or the ledger has no matching response.
            ForbiddenError: The key is not an active member's, or LDAP does not list it.
        """
        challenge = bytes.fromhex(proof.challenge)
        self.challenges.verify(challenge)
        response = Answer.from_challenge(challenge, bytes.fromhex(proof.secret)).answer
        member = _get_active_member(await self.refresh(), proof.address)
        state = await self.wait_for_state(
            lambda state: (member.id, response) in state.challenge_responses
        )
        record = state.challenge_responses.get((member.id, response))
        # A response that was signed with a replaced key proves nothing about the current key.
        if record is None or record.signed.payload.signer != member.address:
            raise UnauthenticatedError(
                "The ledger has no response from this key that matches the challenge and secret."
            )
        self.challenges.consume(challenge)
        await self._require_ldap_entry(member)
        return self.sessions.open(member)

    def admit_request(self, token: str, client_address: str) -> Session:
        """Apply the rate limits to a request, without reading the ledger.

        Call this before `authenticate`, so that an anonymous caller causes no call to the chain.

        Returns:
            The session of `token`, which the ledger may since have ended.

        Raises:
            UnauthenticatedError: `token` has no session.
            RateLimitError: The member or `client_address` has sent too many requests.
        """
        try:
            session = self.sessions.get(token)
        except UnauthenticatedError:
            self.anonymous_limiter.consume(client_address)
            raise
        self._member_limiter.consume(session.member.name)
        return session

    async def authenticate(self, token: str) -> Session:
        """Read the ledger, and return the session of `token` if it is still valid."""
        await self.refresh()
        return self.sessions.get(token)

    def verify_delegation_tokens(self, round_id: int, tokens: Sequence[str]) -> dict[str, str]:
        """Verify the signatures of `tokens` for the round, and return them by signer address.

        Raises:
            UnauthenticatedError: A token is invalid or repeated, or there are none or too many.
        """
        tokens_by_address = {}
        for token in tokens[:MAX_DELEGATION_TOKENS]:
            match = _DELEGATION_TOKEN.fullmatch(token)
            if not (match and self._is_delegation_signed(round_id, **match.groupdict())):
                raise UnauthenticatedError(
                    f"A delegation token is not signed for round {round_id} of this hub's "
                    "consortium.",
                    "Check the hub's address.",
                )
            tokens_by_address[match["address"]] = token
        if not 0 < len(tokens_by_address) == len(tokens):
            raise UnauthenticatedError(
                f"Send 1 to {MAX_DELEGATION_TOKENS} delegation tokens of different members."
            )
        return tokens_by_address

    async def authenticate_delegators(self, tokens_by_address: Mapping[str, str]) -> list[Session]:
        """Read the ledger, and return a session for the signer of each verified token.

        Raises:
            ForbiddenError: A signer is not an active member, or LDAP does not list its key.
        """
        state = await self.refresh()
        sessions = [
            Session(_get_active_member(state, address), math.inf, token)
            for address, token in tokens_by_address.items()
        ]
        for session in sessions:
            await self._require_ldap_entry(session.member)
        return sessions

    def _is_delegation_signed(self, round_id: int, address: str, signature: str) -> bool:
        statement = build_delegation_statement(self.state.domain, address, round_id)
        return is_authentic(SignedStatement(statement, bytes.fromhex(signature)))

    async def _require_ldap_entry(self, member: Member) -> None:
        if self._ldap and not await asyncio.to_thread(self._ldap.has_key, member.address):
            raise ForbiddenError(
                f"The hub's directory does not list the key {member.address} of {member.name}.",
                "Ask the hub's operator to list it.",
            )


def _get_active_member(state: State, address: str) -> Member:
    member = state.find_member_by_address(address)
    if member is None or not member.is_active:
        raise ForbiddenError(f"{address} is not the key of an active member.")
    return member
