"""Routes for the web pages, and for the list of ledger statements that only they use."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from fedledger_node.api.parameters import VIEWER, PageSize, get_page_numbers
from fedledger_node.runtime.ledger_watcher import LedgerWatcher
from fedledger_node.schemas.base import Entry, StatementInfo
from fedledger_node.web.document import render_node_pages
from fedledger_registry.replay.state import State

_SUBJECT_FIELDS = ("model", "version", "agreement", "round", "member", "name", "applicant")


def create_page_router(*, has_ldap: bool) -> APIRouter:
    """Return the route `/`. With `has_ldap`, the page offers sign-in with a password."""
    router = APIRouter()

    @router.get("/", name="pages", include_in_schema=False)
    def get_pages() -> HTMLResponse:
        """Return the HTML document. It contains no data, so it needs no token."""
        document = render_node_pages(ldap_sign_in=has_ldap)
        headers = {
            "content-security-policy": f"{document.policy}; frame-ancestors 'none'",
            "cross-origin-opener-policy": "same-origin",
            "referrer-policy": "no-referrer",
            "x-content-type-options": "nosniff",
            "cache-control": "no-store",
        }
        return HTMLResponse(document.html, headers=headers)

    return router


def create_statement_router(watcher: LedgerWatcher) -> APIRouter:
    """Return the route `/v1/statements`."""
    router = APIRouter(tags=["pages"])

    @router.get("/v1/statements", name="list_statements", dependencies=VIEWER)
    def list_statements(
        before: Annotated[int | None, Query(gt=0, description="A statement's number.")] = None,
        limit: PageSize = 100,
    ) -> list[StatementInfo]:
        """List the statements that the members signed, newest first."""
        state = watcher.fetch_latest_state()
        numbers = get_page_numbers(len(state.records), before, limit)
        return [_describe_statement(state, number) for number in numbers]

    return router


def _describe_statement(state: State, number: int) -> StatementInfo:
    record = state.records[number - 1]
    signer = record.signed.payload.signer
    fields = vars(record.statement)
    subject = {name: fields[name] for name in _SUBJECT_FIELDS if name in fields}
    if "member" in subject:
        subject["member"] = state.members[subject["member"]].name
    member_id = state.member_ids_by_address.get(signer)
    return StatementInfo(
        number=number,
        kind=record.statement.type_name,
        signer=signer,
        member=state.members[member_id].name if member_id else None,
        about=subject,
        **dict(Entry.from_record(record)),
    )
