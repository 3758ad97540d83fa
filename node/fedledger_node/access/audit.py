"""The audit log, and the caller on whose behalf the current code runs."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from fedledger_node.access.tokens import TOKEN_PATTERN
from fedledger_node.schemas.access import AuditEntry
from fedledger_node.storage.access_database import AuditRepository, AuditRow
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.ldap import normalize_user_name
from fedledger_registry.storage.files import DiskFullError

MAX_ANONYMOUS_ENTRIES_PER_MINUTE = 120
OPERATOR = "operator"
"""The person in the audit entries of commands that access the node's directory directly."""

_MAX_TEXT_LENGTH = 500
_SECRET_PATTERN = re.compile(rf"{TOKEN_PATTERN.pattern}|\b\d(?:[ -]?\d){{12,18}}\b")
"""Matches a token or a card number, which a caller may have sent in place of a name."""
_DECIMAL_NUMBER_PATTERN = re.compile(r"((?<![\w.])\d{1,6}\.\d{13,20}(?![ -]?\d|\w))")
"""Matches a float such as a threshold, whose fractional part is as long as a card number."""
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Caller:
    """The person who caused the current operation, and the details for its audit entry."""

    person: str
    audit_details: list[str] = field(default_factory=list)


CURRENT_CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)
"""Set by the route guard and by `AuditLog.act_on_behalf_of`. Other background work has none."""


def add_audit_detail(detail: str) -> None:
    """Add `detail` to the audit entry of the current caller's operation, if there is a caller."""
    if caller := CURRENT_CALLER.get():
        caller.audit_details.append(detail)


def get_calling_person() -> str:
    """Return the current caller's name, in code that only runs behind the route guard."""
    caller = CURRENT_CALLER.get()
    assert caller
    return caller.person


class AuditLog:
    """An append-only log of who did what. Any thread can use it.

    Anonymous requests beyond `MAX_ANONYMOUS_ENTRIES_PER_MINUTE` are recorded as one count, so they
    cannot fill the disk. While the disk is full, entries go to the process's log instead, and
    their count is recorded once there is space.
    """

    def __init__(self, directory: NodeDirectory) -> None:
        self._repository = AuditRepository(directory)
        self._lock = threading.Lock()
        self._window_end = 0.0
        self._anonymous_count = 0
        """The anonymous entries in the current one-minute window."""
        self._suppressed_count = 0
        """The anonymous entries over the limit whose count is not stored yet."""
        self._lost_count = 0
        """The entries that did not fit on the disk, and whose count is not stored yet."""

    def record(
        self,
        action: str,
        *,
        person: str | None,
        token_id: str | None = None,
        address: str | None = None,
        status: int | None = None,
        detail: str = "",
    ) -> None:
        """Append an entry, which is on the disk when the call returns.

        Args:
            action: What was done, such as a request's method and path.
            person: Who did it, or None for a request without a valid token.
            token_id: The id of the request's token.
            address: The client's IP address.
            status: The response's HTTP status.
            detail: What was acted on. Tokens and card numbers are redacted, as in `action`.
        """
        with self._lock:
            if time.monotonic() >= self._window_end:
                self._window_end = time.monotonic() + 60
                self._anonymous_count = 0
            if person is None:
                self._anonymous_count += 1
                if self._anonymous_count > MAX_ANONYMOUS_ENTRIES_PER_MINUTE:
                    self._suppressed_count += 1
                    return
            action, detail = _sanitize(_redact(action)), _sanitize(_redact_except_floats(detail))
            row = AuditRow(action, detail, person, token_id, address, status)
            rows = [*self._summarize_suppressed(), row]
            if self._lost_count:
                summary = f"The disk had no space for {self._lost_count} entries."
                rows.insert(0, AuditRow("gap", summary))
            try:
                self._repository.append(rows)
                self._lost_count = self._suppressed_count = 0
            except DiskFullError as error:
                self._lost_count += 1
                _logger.error("%s The audit log lacks this entry: %s", error.cause, row)

    @contextmanager
    def act_on_behalf_of(self, person: str, action: str) -> Iterator[None]:
        """Run the block with `person` as the caller, for work that the person set up earlier.

        If the block adds audit details, they are recorded in one entry for `action`.
        """
        caller = Caller(person)
        reset_token = CURRENT_CALLER.set(caller)
        try:
            yield
        finally:
            CURRENT_CALLER.reset(reset_token)
            if caller.audit_details:
                self.record(action, person=person, detail="; ".join(caller.audit_details))

    def list_entries(
        self, *, before: int | None = None, person: str | None = None, limit: int = 100
    ) -> list[AuditEntry]:
        """Return at most `limit` entries, newest first, below number `before` and of `person`."""
        with self._lock:
            self._flush_suppressed()
            name = normalize_user_name(person) if person else None
            return self._repository.list_newest_first(before, name, limit)

    def close(self) -> None:
        """Record the count of any suppressed entries, and close the database."""
        with self._lock:
            self._flush_suppressed()
        self._repository.close()

    def _summarize_suppressed(self) -> list[AuditRow]:
        summary = f"{self._suppressed_count} more requests without a valid token were rejected."
        return [AuditRow("refusals", summary)] if self._suppressed_count else []

    def _flush_suppressed(self) -> None:
        self._repository.append(self._summarize_suppressed())
        self._suppressed_count = 0


def _redact(text: str) -> str:
    return _SECRET_PATTERN.sub("[hidden]", text)


def _redact_except_floats(text: str) -> str:
    parts = _DECIMAL_NUMBER_PATTERN.split(text)  # The floats are at the odd indices.
    parts[::2] = map(_redact, parts[::2])
    return "".join(parts)


def _sanitize(text: str) -> str:
    truncated = text[:_MAX_TEXT_LENGTH]
    return "".join(character if character.isprintable() else "?" for character in truncated)
