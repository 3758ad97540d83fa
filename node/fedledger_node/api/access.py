"""Routes for tokens, sign-in and the audit log."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from fedledger_node.access.guard import note, require
from fedledger_node.access.service import AccessControl
from fedledger_node.api.parameters import ADMIN, PageSize
from fedledger_node.schemas.access import (
    AuditEntry,
    IssuedToken,
    Principal,
    Role,
    SignInRequest,
    TokenInfo,
    TokenRequest,
)
from fedledger_registry.errors import ConflictError
from fedledger_registry.http.rate_limiter import get_client_address


def create_router(access: AccessControl) -> APIRouter:
    """Return the routes under `/v1/tokens`, `/v1/sign-in` and `/v1/audit`."""
    router = APIRouter(prefix="/v1", tags=["access"])

    @router.post("/tokens", name="issue_token", status_code=201)
    def issue_token(
        request: Request, body: TokenRequest, admin: Annotated[Principal, require(Role.ADMIN)]
    ) -> IssuedToken:
        """Issue a token. Its secret is in this response only."""
        issued = access.tokens.issue(
            body.person, body.roles, issued_by=admin.person, lifetime=body.lifetime_seconds
        )
        note(request, _describe_token(issued))
        return issued

    @router.get("/tokens", name="list_tokens", dependencies=ADMIN)
    def list_tokens() -> list[TokenInfo]:
        """List all tokens without their secrets, oldest first."""
        return access.tokens.list_all()

    @router.delete("/tokens/{token_id}", name="revoke_token", dependencies=ADMIN)
    def revoke_token(request: Request, token_id: str) -> TokenInfo:
        """Revoke a token with immediate effect."""
        revoked = access.tokens.revoke(token_id)
        note(request, _describe_token(revoked))
        return revoked

    @router.post("/sign-in", name="sign_in")
    def sign_in(request: Request, credentials: SignInRequest) -> IssuedToken:
        """Exchange an LDAP name and password for a short-lived token."""
        if access.ldap is None:
            raise ConflictError("This node has no LDAP directory.", "Ask an admin for a token.")
        # The name of a failed attempt is not logged, as people type their password into that field.
        password = credentials.password.get_secret_value()
        issued = access.ldap.sign_in(credentials.name, password, get_client_address(request))
        note(request, _describe_token(issued), access.tokens.verify(issued.token))
        return issued

    @router.get("/sign-in", name="who_is_signed_in")
    async def get_principal(principal: Annotated[Principal, require(None)]) -> Principal:
        """Return the holder and the roles of the request's token."""
        return principal

    @router.delete("/sign-in", name="sign_out")
    def sign_out(principal: Annotated[Principal, require(None)]) -> TokenInfo:
        """Revoke the request's own token."""
        return access.tokens.revoke(principal.token_id)

    @router.get("/audit", name="read_audit_log", dependencies=ADMIN)
    def read_audit_log(
        before: Annotated[
            int | None, Query(gt=0, lt=2**63, description="An entry's number.")
        ] = None,
        person: str | None = None,
        limit: PageSize = 100,
    ) -> list[AuditEntry]:
        """List audit entries, newest first."""
        return access.audit.list_entries(before=before, person=person, limit=limit)

    return router


def _describe_token(token: TokenInfo) -> str:
    return f"token {token.id} for {token.person} as {', '.join(token.roles)}"
