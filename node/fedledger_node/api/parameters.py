"""The route guards and the parameter types that several resources share."""

from typing import Annotated

from fastapi import Path, Query

from fedledger_node.access.guard import require
from fedledger_node.schemas.access import Role
from fedledger_registry.statements.values import NAME_PATTERN

VIEWER = [require(Role.VIEWER)]
SCORER = [require(Role.SCORER)]
TRAINER = [require(Role.TRAINER)]
APPROVER = [require(Role.APPROVER)]
ADMIN = [require(Role.ADMIN)]

BINARY_MEDIA_TYPE = "application/octet-stream"

PathName = Annotated[str, Path(pattern=NAME_PATTERN)]
PageSize = Annotated[int, Query(gt=0, le=1000)]


def get_page_numbers(count: int, before: int | None, limit: int) -> range:
    """Return at most `limit` of the numbers from 1 to `count`, descending from below `before`."""
    return range(min(count, before - 1) if before else count, 0, -1)[:limit]
