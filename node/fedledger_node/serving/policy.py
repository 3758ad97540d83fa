"""The rule that selects the version that a bank serves. Every function here is pure.

A bank that has served a model keeps serving some version of it until one of its own approvers
stops it. No vote can leave the model without a version.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedledger_node.schemas.models import VoteAction
from fedledger_node.schemas.serving import WaitingVersion
from fedledger_node.storage.version_tables import ChampionHistory

type BlockerFinder = Callable[[int], WaitingVersion | None]
"""Returns why the version with the given number cannot take over, or None if it can."""


@dataclass(frozen=True)
class ServingState:
    """The ledger's decisions on one model, and the bank's own. Versions are given by number."""

    champions: ChampionHistory
    revoked: frozenset[int]
    pinned: int | None
    refused: frozenset[int]
    is_stopped: bool
    served: int | None
    previously_served: tuple[int, ...]
    """The other versions that the bank has served, the most recent first."""


class Selection(NamedTuple):
    """The version to serve, and the versions that would be preferred if they could take over."""

    version: int | None
    waiting: list[WaitingVersion]


def select_version(state: ServingState, find_blocker: BlockerFinder) -> Selection:
    """Return the first version in the order of preference that is served or can take over.

    The order is the pin, the champion, the former champions, the served version and the versions
    served before it. If none qualifies, the served version stays even if it is revoked or voted
    out, unless the bank has refused it.
    """
    if state.is_stopped:
        return Selection(None, [])
    preferences = [state.pinned] if state.pinned else []
    preferences += state.champions.list_numbers()
    if state.served:
        preferences += _exclude_voted_out(state, [state.served, *state.previously_served])
    waiting: list[WaitingVersion] = []
    for number in _exclude_blocked(state, preferences):
        if number == state.served or not (blocker := find_blocker(number)):
            return Selection(number, waiting)
        waiting.append(blocker)
    return Selection(None if state.served in state.refused else state.served, waiting)


def find_rollback_target(state: ServingState, find_blocker: BlockerFinder) -> int | None:
    """Return the version to return to from the served one. It is never one that was voted out."""
    numbers = [*state.previously_served, *state.champions.list_numbers()]
    for number in _exclude_blocked(state, _exclude_voted_out(state, numbers)):
        if number != state.served and not find_blocker(number):
            return number
    return None


def apply_refusal(state: ServingState, number: int) -> ServingState:
    """Return `state` with version `number` refused, and without a pin on it."""
    pinned = None if state.pinned == number else state.pinned
    return replace(state, refused=state.refused | {number}, pinned=pinned)


def apply_vote(state: ServingState, action: VoteAction, number: int) -> ServingState:
    """Return `state` after a vote for `action` on version `number`, or 0 for none, has carried."""
    champions = state.champions
    if action != "revoke":
        champions = champions.replace_champion(number or None, is_demotion=action == "roll_back")
        return replace(state, champions=champions)
    if champions.champion == number:
        champions = champions.replace_champion(None, is_demotion=True)
    return replace(state, champions=champions, revoked=state.revoked | {number})


def _exclude_blocked(state: ServingState, numbers: Iterable[int]) -> list[int]:
    blocked = state.refused | state.revoked
    return [number for number in dict.fromkeys(numbers) if number not in blocked]


def _exclude_voted_out(state: ServingState, numbers: Iterable[int]) -> list[int]:
    return [number for number in numbers if number not in state.champions.voted_out]
