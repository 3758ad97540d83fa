"""A member's identity, with its connections to the ledger and the hub."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack

from fedledger_node.access.audit import add_audit_detail
from fedledger_node.consortium.keyring import Keyring
from fedledger_node.consortium.proposers import ProposerLog
from fedledger_registry.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    RateLimitError,
    UnavailableError,
)
from fedledger_registry.http.settings import ClientConfig
from fedledger_registry.hub.client import HubClient
from fedledger_registry.identity import Identity
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.replay.entries import Member
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import RotateKeys, Statement

_FIELDS_OMITTED_FROM_AUDIT = {"policy", "plan", "hyperparameters", "epoch", "exchange_key"}
_REJECTION_ERRORS = (ConflictError, ForbiddenError, InvalidInputError, NotFoundError)
_logger = logging.getLogger(__name__)


class OutcomeUnknownError(UnavailableError):
    """A signed statement was sent, and the chain neither confirmed nor rejected it."""


class ConsortiumSession:
    """Signs statements and reaches the hub with the member's current keys.

    Attributes:
        ledger: The consortium's ledger.
    """

    def __init__(
        self,
        keyring: Keyring,
        ledger: Ledger,
        proposers: ProposerLog,
        client_config: ClientConfig,
        regional_hub_url: str | None,
    ) -> None:
        """No connection is opened before its first use."""
        self.ledger = ledger
        self._keyring = keyring
        self._proposers = proposers
        self._client_config = client_config
        self._regional_hub_url = regional_hub_url
        self._hub_lock = threading.Lock()
        self._rotation_lock = threading.Lock()
        self._connected_hub_url = ledger.consortium.hub_url
        identity = keyring.get_identity(ledger.state)
        self._hub = self._create_hub_client(identity, self._connected_hub_url)

    @property
    def identity(self) -> Identity:
        """The member's current keys."""
        # A running round holds the hub client, which must sign in with rotated keys too.
        identity = self._hub.identity = self._keyring.get_identity(self.ledger.state)
        return identity

    @property
    def hub_url(self) -> str:
        """The hub's URL on the ledger or, if the ledger has none, in the consortium file."""
        return self.ledger.state.hub.url or self.ledger.consortium.hub_url

    @property
    def hub(self) -> HubClient:
        """The client for the hub at `hub_url`."""
        with self._hub_lock:
            identity = self.identity
            if (url := self.hub_url) != self._connected_hub_url:
                previous_hub = self._hub
                self._hub = self._create_hub_client(identity, url)
                self._connected_hub_url = url
                previous_hub.close()
            return self._hub

    @property
    def member(self) -> Member | None:
        """This bank in the last ledger state, or None if its key is not a member's."""
        return self.ledger.state.find_member_by_address(self.identity.address)

    @property
    def member_id(self) -> int:
        """This bank's member id. Reading it raises `ForbiddenError` if the bank has none."""
        if (member := self.member) is None:
            raise ForbiddenError(
                f"This node's key {self.identity.address} is not a member's.",
                "Apply for membership, or check the keystore and the consortium file.",
            )
        return member.id

    def submit(
        self, *statements: Statement, stage: Callable[[ExitStack], None] | None = None
    ) -> str:
        """Sign `statements`, record them in one transaction, and return its hash.

        Args:
            *statements: The statements.
            stage: Stores what the node needs if the statements are recorded, and registers on its
                argument the callbacks that undo this. It runs just before the statements are sent.
                The callbacks run if the ledger rejects them, but not if the outcome is unknown. So
                whatever it stores must have no effect until the ledger has the statements.

        Raises:
            ConflictError: The ledger's state rules out a statement.
            ForbiddenError: The member may not make a statement.
            OutcomeUnknownError: The statements were sent, and may still be recorded.
            UnavailableError: The chain is unreachable, and nothing was sent.
        """
        type_names = [statement.type_name for statement in statements]
        for type_name, statement in zip(type_names, statements, strict=True):
            fields = [
                f"{name}={value}"
                for name, value in vars(statement).items()
                if name not in _FIELDS_OMITTED_FROM_AUDIT
            ]
            add_audit_detail(" ".join([type_name, *fields]))
        is_sent = False

        def prepare_to_send() -> None:
            nonlocal is_sent
            for statement in statements:
                self._proposers.record(statement, rollback)
            if stage:
                stage(rollback)
            is_sent = True

        with ExitStack() as rollback:
            try:
                transaction = self.ledger.submit(
                    self.identity.signer, *statements, before_send=prepare_to_send
                )
            except BaseException as error:
                if not is_sent or isinstance(error, _REJECTION_ERRORS):
                    raise
                rollback.pop_all()
                add_audit_detail("outcome unknown")
                if isinstance(error, UnavailableError | RateLimitError):
                    raise OutcomeUnknownError(
                        f"{', '.join(type_names)} was sent, but not confirmed. {error.cause}",
                        "It can still be recorded within ten minutes, and then takes full effect. "
                        "Check the ledger before you repeat the request.",
                    ) from error
                raise
            rollback.pop_all()
        add_audit_detail(f"transaction {transaction}")
        _logger.info("Signed %s in %s", ", ".join(type_names), transaction)
        return transaction

    def submit_vote(self, state: State, vote: Statement) -> tuple[frozenset[int], bool]:
        """Submit `vote`, which was not yet cast in `state`.

        Returns:
            The ids of the members who have cast this vote, and whether it has reached its quorum.
        """
        self.submit(vote)
        # The ledger removes a ballot once it reaches its quorum.
        if voters := self.ledger.state.open_votes.get(vote):
            return voters, False
        return state.open_votes.get(vote, frozenset()) | {self.member_id}, True

    def rotate_keys(self, address: str | None = None) -> None:
        """Replace the member's keys. `address` is the new signing key in an external signer."""
        with self._rotation_lock:
            rotated = self._keyring.prepare_rotation(self.ledger.sync(), address)
            # Keys whose statement was sent are never deleted. A server that reported a rejection
            # could still relay the statement, and the member would then be locked out.
            self.submit(
                RotateKeys(rotated.address, rotated.exchange_key),
                stage=lambda _: self._keyring.save_pending(rotated),
            )

    def close(self) -> None:
        """Close the connections to the hub."""
        self._hub.close()

    def _create_hub_client(self, identity: Identity, url: str) -> HubClient:
        return HubClient(url, self.ledger, identity, self._client_config, self._regional_hub_url)
