"""The route guard, which checks each request's token and role, and the audit middleware."""

from collections.abc import Awaitable, Callable, Collection
from functools import cache, partial
from typing import Any

from anyio import to_thread
from fastapi import Depends, FastAPI, Request
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedledger_node.access.audit import CURRENT_CALLER, AuditLog, Caller
from fedledger_node.access.service import AccessControl
from fedledger_node.schemas.access import GRANTING_ROLES, Principal, Role
from fedledger_registry.errors import ForbiddenError, UnauthenticatedError
from fedledger_registry.http.rate_limiter import get_client_address

_SCHEME_NAME = "token"
TOKEN_SECURITY: dict[str, Any] = {"security": [{_SCHEME_NAME: []}]}

_PRINCIPAL_KEY = "fedledger.principal"
_AUDIT_DETAILS_KEY = "fedledger.audit_details"
_READ_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})


def install_guard(app: FastAPI, access: AccessControl, *, read_only: Collection[str] = ()) -> None:
    """Make `require` work in `app`, and record its requests in the audit log.

    Args:
        app: The application.
        access: The tokens, rate limits and audit log to use.
        read_only: The paths that take a POST but change nothing. Only their failures are recorded.
    """
    app.state.access = access
    app.add_middleware(_AuditMiddleware, audit=access.audit, read_only=read_only)


@cache
def require(role: Role | None) -> Any:
    """Return the FastAPI dependency that guards a route.

    Use it as `principal: Annotated[Principal, require(Role.TRAINER)]` or in `dependencies=[...]`.
    The dependency yields the caller's `Principal`, and sets `CURRENT_CALLER` for the services that
    the route calls. It responds with 401 to an invalid token, with 403 to a missing role, and with
    429 to a request over the rate limit.

    Args:
        role: The required role, or None to accept any valid token.
    """
    return Depends(_RouteGuard(role))


def create_guard(role: Role) -> Callable[[Request], Awaitable[Principal]]:
    """Return the check of `require(role)` as a function, which a route awaits before all else.

    It saves the resolution of a dependency. The route declares `TOKEN_SECURITY` in its OpenAPI.
    """
    return _RouteGuard(role)


def note(request: Request, detail: str, principal: Principal | None = None) -> None:
    """Add `detail` to the audit entry of `request`.

    A route without a guard, such as signing in, also passes the `principal` that it identified.
    """
    request.scope.setdefault(_AUDIT_DETAILS_KEY, []).append(detail)
    if principal:
        request.scope[_PRINCIPAL_KEY] = principal


class _RouteGuard(HTTPBearer):
    """The guard is itself the security scheme, so that a route needs only one dependency."""

    def __init__(self, role: Role | None) -> None:
        super().__init__(
            scheme_name=_SCHEME_NAME, description="From an admin, or from /v1/sign-in."
        )
        self.role = role

    # It is async because a context variable set in a worker thread would not reach the route.
    async def __call__(self, request: Request) -> Principal:  # type: ignore[override]
        access: AccessControl = request.app.state.access
        try:
            principal = access.tokens.verify(_parse_bearer_token(request))
        except UnauthenticatedError:
            access.anonymous_limiter.consume(get_client_address(request))
            raise
        # Scoring has no rate limit. Other requests are limited before the principal is stored, so
        # that requests over the limit count as anonymous in the audit log and cannot fill the disk.
        if self.role is not Role.SCORER or not principal.has_role(Role.SCORER):
            access.token_limiter.consume(principal.token_id)
        request.scope[_PRINCIPAL_KEY] = principal
        if self.role and not principal.has_role(self.role):
            roles = " or ".join(role for role in Role if role in GRANTING_ROLES[self.role])
            raise ForbiddenError(f"This needs the role {roles}.", "Ask an admin for such a token.")
        audit_details = request.scope.setdefault(_AUDIT_DETAILS_KEY, [])
        CURRENT_CALLER.set(Caller(principal.person, audit_details))
        return principal


def _parse_bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise UnauthenticatedError(
            "The request has no token.", "Send the header 'Authorization: Bearer TOKEN'."
        )
    return token.strip()


class _AuditMiddleware:
    """Records each request that fails or can change state, before its response is sent."""

    def __init__(self, app: ASGIApp, audit: AuditLog, read_only: Collection[str]) -> None:
        self._app = app
        self._audit = audit
        self._read_only_paths = frozenset(read_only)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_responded = False

        async def record_and_send(message: Message) -> None:
            nonlocal has_responded
            if not has_responded:
                has_responded = True
                is_read = scope["method"] in _READ_METHODS or scope["path"] in self._read_only_paths
                if message["status"] >= 400 or not is_read:
                    await self._record(scope, message["status"])
            await send(message)

        try:
            return await self._app(scope, receive, record_and_send)
        except Exception:
            if not has_responded:
                await self._record(scope, 500)
            raise

    async def _record(self, scope: Scope, status: int) -> None:
        principal: Principal | None = scope.get(_PRINCIPAL_KEY)
        await to_thread.run_sync(
            partial(
                self._audit.record,
                f"{scope['method']} {scope['path']}",
                person=principal.person if principal else None,
                token_id=principal.token_id if principal else None,
                address=scope["client"][0] if scope.get("client") else None,
                status=status,
                detail="; ".join(scope.get(_AUDIT_DETAILS_KEY, ())),
            )
        )
