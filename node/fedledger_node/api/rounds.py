"""Routes for rounds."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic_core import from_json

from fedledger_node.api.parameters import TRAINER, VIEWER, PageSize, get_page_numbers
from fedledger_node.rounds.retry_policy import OPEN_STATUSES
from fedledger_node.rounds.service import RoundProposer, RoundRunner
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.schemas.base import Entry
from fedledger_node.schemas.rounds import RoundInfo, RoundRequest
from fedledger_node.storage.files import UsageStore
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.follower import LedgerTimeoutError
from fedledger_registry.replay.entries import Round
from fedledger_registry.replay.state import State
from fedledger_registry.statements.kinds import DeclineReason

_ABORT_MESSAGES = {
    "declined": "Declined by {}.",
    "disagreement": "The digests of {} differ.",
    "no_quorum": "Too few banks joined in time; missing: {}.",
    "deadline": "The deadline passed with no digest from {}.",
}
_DECLINE_REASONS = {reason.value: reason.name.lower().replace("_", " ") for reason in DeclineReason}


def create_router(
    ledger: Ledger,
    watcher: LedgerWatcher,
    proposer: RoundProposer,
    runner: RoundRunner,
    usage_store: UsageStore,
) -> APIRouter:
    """Return the routes under `/v1/rounds`."""
    router = APIRouter(prefix="/v1/rounds", tags=["rounds"])

    def describe_round(round_id: int) -> RoundInfo:
        state = ledger.state
        now = ledger.get_time()
        round_ = state.get_round(round_id)
        version = state.get_version(round_.model, round_.version) if round_.version else None
        plan = round_.plan
        with suppress(ValueError):  # Another member can record a plan that is not valid JSON.
            plan = from_json(plan.encode(errors="replace"), allow_inf_nan=False)
        return RoundInfo(
            id=round_id,
            agreement=round_.agreement,
            model=round_.model,
            plan=plan,
            status=round_.get_status(now),
            proposer=state.members[round_.proposer].name,
            proposed=Entry.from_record(round_.proposal_record),
            deadline=datetime.fromtimestamp(round_.deadline, UTC),
            roster=state.get_member_names(round_.roster),
            contributions={
                state.members[member_id].name: result.contribution
                for member_id, result in round_.results.items()
            },
            progress=runner.get_progress(round_id),
            usage=usage_store.find(round_id),
            version=round_.version,
            digest=version.digest if version else None,
            published=Entry.from_record(version.publication_record) if version else None,
            cause=_describe_abort(state, round_, now),
            error=runner.get_error(round_id),
            notice=runner.get_notice(round_id),
        )

    @router.post("", name="propose_round", status_code=201, dependencies=TRAINER)
    def propose_round(request: RoundRequest) -> RoundInfo:
        """Start a round. Each node validates the plan against its agreement, and then joins."""
        return describe_round(proposer.propose(request))

    @router.get("", name="list_rounds", dependencies=VIEWER)
    def list_rounds(
        before: Annotated[int | None, Query(gt=0, description="A round's number.")] = None,
        limit: PageSize = 100,
    ) -> list[RoundInfo]:
        """List the rounds, newest first."""
        round_count = len(watcher.fetch_latest_state().rounds)
        return list(map(describe_round, get_page_numbers(round_count, before, limit)))

    @router.get("/{round}", name="get_round", dependencies=VIEWER)
    def get_round(
        round: int,
        wait: Annotated[float, Query(ge=0, le=30, description="Seconds to wait for its end.")] = 0,
    ) -> RoundInfo:
        """Return one round, optionally after waiting for it to end."""

        def has_ended(state: State) -> bool:
            return state.get_round(round).get_status(ledger.get_time()) not in OPEN_STATUSES

        watcher.fetch_latest_state()
        with suppress(LedgerTimeoutError):
            ledger.wait(has_ended, wait)
        return describe_round(round)

    return router


def _describe_abort(state: State, round_: Round, now: int) -> str | None:
    abort = round_.abort(now)
    if abort is None:
        return None
    names = []
    for member_id in abort.members:
        name = state.members[member_id].name
        if member_id in round_.declines:
            name += f" ({_DECLINE_REASONS.get(round_.declines[member_id], 'other')})"
        names.append(name)
    cause = _ABORT_MESSAGES[abort.cause].format(", ".join(names))
    if DeclineReason.OUTSIDE_AGREEMENT in round_.declines.values():
        cause += " A node of release 0.1 also gives that reason for a later release's plan."
    if DeclineReason.NO_DATA in round_.declines.values():
        cause += (
            " Only that bank's node shows why it has no usable rows. They may have reached the "
            "agreement's max_rounds_on_same_rows."
        )
    return cause
