"""Routes for agreements."""

from contextlib import suppress

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from fedledger_node.api.parameters import APPROVER, TRAINER, VIEWER
from fedledger_node.consortium.agreement_text import format_agreement, format_diff
from fedledger_node.consortium.agreements import AgreementStore
from fedledger_node.governance.agreements import AgreementService
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.schemas.agreements import (
    AgreementInfo,
    AgreementRequest,
    DraftInfo,
    SignatureRequest,
)
from fedledger_node.schemas.base import Entry
from fedledger_registry.canonical import compute_sha256
from fedledger_registry.errors import FedledgerError, IntegrityError, InvalidInputError
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.statements.kinds import TOTAL_BUDGET


def create_router(
    ledger: Ledger, watcher: LedgerWatcher, agreements: AgreementStore, service: AgreementService
) -> APIRouter:
    """Return the routes under `/v1/agreements`."""
    router = APIRouter(prefix="/v1/agreements", tags=["agreements"])

    def describe_agreement(agreement_id: int) -> AgreementInfo:
        return _build_info(ledger, agreements, agreement_id)

    def format_terms(agreement_id: int) -> str:
        policy = ledger.state.policy(agreement_id)
        task = None
        with suppress(FedledgerError):
            task = agreements.fetch_task(agreement_id)
        return format_agreement(policy, task)

    @router.post("", name="propose_agreement", status_code=201, dependencies=TRAINER)
    def propose_agreement(request: AgreementRequest) -> AgreementInfo:
        """Propose an agreement. It takes effect once every participant, this one too, signs it."""
        return describe_agreement(service.propose(request))

    @router.post("/drafts", name="draft_agreement", dependencies=TRAINER)
    def create_draft(request: AgreementRequest) -> DraftInfo:
        """Validate and show an agreement without proposing it."""
        policy, task = service.build_draft(request)
        text = format_agreement(policy, task)
        diff = None
        if amended_id := request.amends:
            diff = format_diff(format_terms(amended_id), text, f"agreement {amended_id}", "draft")
        terms = policy.model_dump(include=set(AgreementRequest.model_fields))
        return DraftInfo(
            digest=compute_sha256(policy.to_bytes()),
            text=text,
            difference=diff,
            request=AgreementRequest(**terms | {"task": task.to_toml(), "amends": request.amends}),
        )

    @router.get("", name="list_agreements", dependencies=VIEWER)
    def list_agreements() -> list[AgreementInfo]:
        """List all agreements, oldest first."""
        return list(map(describe_agreement, watcher.fetch_latest_state().agreements))

    @router.get("/{agreement}", name="get_agreement", dependencies=VIEWER)
    def get_agreement(agreement: int) -> AgreementInfo:
        """Return one agreement."""
        watcher.fetch_latest_state()
        return describe_agreement(agreement)

    @router.get(
        "/{agreement}/text", name="get_text", dependencies=VIEWER, response_class=PlainTextResponse
    )
    def get_text(agreement: int) -> str:
        """Return the terms as sentences, with the task and the digest to pass when signing."""
        info = get_agreement(agreement)
        amendment = f", amending agreement {info.amends}" if info.amends else ""
        title = f"Agreement {agreement} ({info.status}), proposed by {info.proposer}{amendment}"
        return f"{title}\nDigest: {info.digest}\n\n{format_terms(agreement)}"

    @router.get(
        "/{agreement}/difference",
        name="get_difference",
        dependencies=VIEWER,
        response_class=PlainTextResponse,
    )
    def get_difference(agreement: int, against: int | None = None) -> str:
        """Return a diff of the terms and the task, by default against the amended agreement."""
        state = watcher.fetch_latest_state()
        other_id = against or state.get_agreement(agreement).terms.amends
        if not other_id:
            raise InvalidInputError(
                f"Agreement {agreement} amends none.", "Name one to compare with."
            )
        texts = format_terms(other_id), format_terms(agreement)
        return format_diff(*texts, f"agreement {other_id}", f"agreement {agreement}")

    @router.get(
        "/{agreement}/task", name="get_task", dependencies=TRAINER, response_class=PlainTextResponse
    )
    def get_task(agreement: int) -> str:
        """Return the task file, verified against its digest. It contains the category key."""
        watcher.fetch_latest_state()
        return agreements.fetch_task(agreement).to_toml()

    @router.put("/{agreement}/signature", name="sign_agreement", dependencies=APPROVER)
    def sign_agreement(agreement: int, request: SignatureRequest) -> AgreementInfo:
        """Sign the agreement. From then on, the node joins every round that it allows."""
        changes = service.sign(agreement, request)
        return describe_agreement(agreement).model_copy(update={"changes": changes})

    @router.post("/{agreement}/withdrawal", name="withdraw_from_agreement", dependencies=APPROVER)
    def withdraw_from_agreement(agreement: int) -> AgreementInfo:
        """End or reject the agreement, and give up this bank's vote on its model."""
        service.withdraw(agreement)
        return describe_agreement(agreement)

    return router


def _build_info(ledger: Ledger, agreements: AgreementStore, agreement_id: int) -> AgreementInfo:
    state = ledger.state
    agreement = state.get_agreement(agreement_id)
    policy = None
    with suppress(IntegrityError):  # A member can record a policy that is not valid.
        policy = state.policy(agreement_id)
    signed = agreements.find_signed(agreement_id)
    return AgreementInfo(
        id=agreement_id,
        model=agreement.model,
        status=agreement.get_status(ledger.get_time()),
        policy=policy,
        digest=agreement.digest,
        proposer=state.members[agreement.proposer].name,
        proposed=Entry.from_record(agreement.proposal_record),
        signatures={
            state.members[member_id].name: Entry.from_record(record)
            for member_id, record in agreement.signatures.items()
        },
        awaited=state.get_member_names(agreement.participants - agreement.signatures.keys()),
        amends=agreement.terms.amends or None,
        withdrawn=state.get_member_names(agreement.withdrawn_members),
        rounds=agreement.round_count,
        budget_spent=agreement.spent_budget / TOTAL_BUDGET if policy and policy.epsilon else None,
        dataset=signed.dataset if signed else None,
        hold_back=signed.holdout_fraction if signed else None,
        test_dataset=signed.test_dataset if signed else None,
    )
