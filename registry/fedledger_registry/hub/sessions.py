"""Challenges, and the sessions that members get by responding to one.

Both are kept in memory only, and are used from the event loop only.
"""

import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass, field

from fedledger_registry.errors import UnauthenticatedError
from fedledger_registry.replay.entries import Member
from fedledger_registry.replay.state import State

CHALLENGE_LIFETIME_SECONDS = 120
SESSION_LIFETIME_SECONDS = 15 * 60
MAX_SESSIONS_PER_MEMBER = 32

_NONCE_BYTES = 16
_EXPIRY_BYTES = 8
_MAC_BYTES = 16
_REMEDY = "Request a new challenge."


class ChallengeIssuer:
    """Issues stateless challenges: a nonce, an expiry time, and the hub's MAC over both.

    Nothing is stored until a member has responded, so an unauthenticated caller can neither fill
    the hub's memory nor evict a member's challenge.
    """

    def __init__(self, lifetime_seconds: float = CHALLENGE_LIFETIME_SECONDS) -> None:
        self._lifetime_seconds = lifetime_seconds
        self._key = secrets.token_bytes(32)
        self._consumed: dict[bytes, int] = {}

    def issue(self) -> bytes:
        """Return a new challenge."""
        expiry = int(time.time() + self._lifetime_seconds).to_bytes(_EXPIRY_BYTES)
        body = secrets.token_bytes(_NONCE_BYTES) + expiry
        return body + self._compute_mac(body)

    def verify(self, challenge: bytes) -> int:
        """Return the expiry of `challenge` as a Unix timestamp.

        Raises:
            UnauthenticatedError: `challenge` is from another hub, expired or already consumed.
        """
        body, mac = challenge[:-_MAC_BYTES], challenge[-_MAC_BYTES:]
        if not hmac.compare_digest(mac, self._compute_mac(body)):
            raise UnauthenticatedError("This hub did not issue the challenge.", _REMEDY)
        expiry = int.from_bytes(body[_NONCE_BYTES:])
        if expiry <= time.time():
            raise UnauthenticatedError("The challenge has expired.", _REMEDY)
        if challenge in self._consumed:
            raise UnauthenticatedError("The challenge was already used.", _REMEDY)
        return expiry

    def consume(self, challenge: bytes) -> None:
        """Verify `challenge`, and record it so that it cannot be used again."""
        now = time.time()
        self._consumed = {key: expiry for key, expiry in self._consumed.items() if expiry > now}
        self._consumed[challenge] = self.verify(challenge)

    def _compute_mac(self, body: bytes) -> bytes:
        return hmac.digest(self._key, body, "sha256")[:_MAC_BYTES]


@dataclass(frozen=True)
class Session:
    """An authenticated member.

    Attributes:
        member: The member's ledger entry when it authenticated.
        expires_at: The end of the session as a Unix timestamp.
        delegation_token: The member's token, if it authenticated with one instead of a challenge.
    """

    member: Member
    expires_at: float
    delegation_token: str = field(default="", repr=False)

    def is_valid(self, state: State) -> bool:
        """Return whether the member's status and keys are unchanged in `state`."""
        return state.members.get(self.member.id) == self.member


class SessionStore:
    """The open sessions, by the hash of their bearer token."""

    def __init__(self, lifetime_seconds: float = SESSION_LIFETIME_SECONDS) -> None:
        self.lifetime_seconds = lifetime_seconds
        self._sessions: dict[bytes, Session] = {}

    def open(self, member: Member) -> str:
        """Return the token of a new session. Over the limit, the member's oldest session ends."""
        token = secrets.token_urlsafe(32)
        self._sessions[_hash_token(token)] = Session(member, time.time() + self.lifetime_seconds)
        keys = [key for key, session in self._sessions.items() if session.member.id == member.id]
        for key in keys[:-MAX_SESSIONS_PER_MEMBER]:
            del self._sessions[key]
        return token

    def get(self, token: str) -> Session:
        """Return the session of `token`.

        Raises:
            UnauthenticatedError: `token` is unknown, or its session has ended.
        """
        session = self._sessions.get(_hash_token(token))
        if session is None or session.expires_at <= time.time():
            raise UnauthenticatedError("The session is unknown or has ended.", _REMEDY)
        return session

    def on_ledger_update(self, state: State) -> None:
        """End the sessions of members whose status or keys have changed in `state`."""
        self._sessions = {
            key: session for key, session in self._sessions.items() if session.is_valid(state)
        }


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
