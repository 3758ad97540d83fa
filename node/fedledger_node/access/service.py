"""A node's tokens, audit log, sign-in and request rate limits."""

from fedledger_node.access.audit import OPERATOR, AuditLog
from fedledger_node.access.sign_in import LdapSignIn, SignInSettings
from fedledger_node.access.tokens import TokenService
from fedledger_node.schemas.access import Role
from fedledger_node.storage.directory import NodeDirectory
from fedledger_registry.http.rate_limiter import RateLimiter

MAX_TOKEN_REQUESTS_PER_MINUTE = 30_000
MAX_ANONYMOUS_REQUESTS_PER_MINUTE = 3_000


class AccessControl:
    """The state behind the route guard."""

    def __init__(self, directory: NodeDirectory, sign_in: SignInSettings | None = None) -> None:
        """Open the access database in `directory`. `sign_in` enables signing in through LDAP."""
        self._admin_token_file = directory.admin_token_file
        self.tokens = TokenService(directory)
        self.audit = AuditLog(directory)
        self.ldap = LdapSignIn(sign_in, self.tokens) if sign_in else None
        self.token_limiter = RateLimiter.per_minute(
            MAX_TOKEN_REQUESTS_PER_MINUTE, "requests with one token"
        )
        self.anonymous_limiter = RateLimiter.per_minute(
            MAX_ANONYMOUS_REQUESTS_PER_MINUTE, "requests without a token"
        )

    def create_admin_token(self, *, force: bool = False) -> bool:
        """Issue the first admin token, and write it to the admin token file.

        A node that has ever had an admin token gets no new one, so a restart does not undo a
        revocation.

        Args:
            force: Whether to issue one regardless, for an operator who has lost every admin token.

        Returns:
            Whether a token was issued.
        """
        if not force and any(Role.ADMIN in token.roles for token in self.tokens.list_all()):
            return False
        issued = self.tokens.issue(
            "admin", [Role.ADMIN], issued_by=OPERATOR, file=self._admin_token_file
        )
        detail = f"token {issued.id} for {issued.person}"
        self.audit.record("create an admin token", person=OPERATOR, detail=detail)
        return True

    def close(self) -> None:
        """Close the access database."""
        self.audit.close()
        self.tokens.close()
