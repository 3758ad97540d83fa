"""Signing in with a name and a password that the bank's LDAP server verifies."""

from contextlib import ExitStack

from pydantic import Field

from fedledger_node.access.tokens import TokenService
from fedledger_node.schemas.access import IssuedToken, Role
from fedledger_registry.errors import ForbiddenError, UnauthenticatedError
from fedledger_registry.http.rate_limiter import RateLimiter
from fedledger_registry.ldap import normalize_user_name
from fedledger_registry.ldap.settings import LdapSettings

MAX_FAILURES_PER_NAME = 5
MAX_FAILURES_PER_ADDRESS = 50
FAILURE_WINDOW_SECONDS = 300


class SignInSettings(LdapSettings):
    """The settings file of `fedledger node --ldap`."""

    groups: dict[Role, list[str]] = Field(min_length=1)
    """For each role, the distinguished names of the groups whose members have it."""
    lifetime_seconds: int = Field(3600, gt=0, le=86400)


class LdapSignIn:
    """Exchanges LDAP credentials for short-lived tokens, and limits failed attempts."""

    def __init__(self, settings: SignInSettings, tokens: TokenService) -> None:
        from fedledger_registry.ldap.client import LdapClient, normalize_dn

        self._ldap = LdapClient(settings)
        self._groups = {
            role: set(map(normalize_dn, names)) for role, names in settings.groups.items()
        }
        self._token_lifetime = settings.lifetime_seconds
        self._tokens = tokens
        self._name_limiter = RateLimiter(MAX_FAILURES_PER_NAME, FAILURE_WINDOW_SECONDS)
        self._address_limiter = RateLimiter(MAX_FAILURES_PER_ADDRESS, FAILURE_WINDOW_SECONDS)

    def sign_in(self, name: str, password: str, address: str) -> IssuedToken:
        """Verify `name` and `password`, and issue a token with the roles of the user's groups.

        Raises:
            RateLimitError: `name` or the client's IP `address` has failed too often.
            UnauthenticatedError: The name or the password is wrong.
            ForbiddenError: None of the user's groups has a role.
            UnavailableError: The LDAP server is unreachable.
        """
        # Every attempt is counted first, and is refunded unless the credentials are wrong.
        with ExitStack() as refunds:
            limits = (
                (self._address_limiter, address),
                (self._name_limiter, normalize_user_name(name)),
            )
            for limiter, key in limits:
                limiter.consume(key)
                refunds.callback(limiter.refund, key)
            user = self._ldap.authenticate(name, password)
            if user is None:
                refunds.pop_all()
                raise UnauthenticatedError("The name or the password is wrong.")
        roles = [role for role, groups in self._groups.items() if groups & user.groups]
        if not roles:
            raise ForbiddenError(
                f"{user.name} is in no group that has a role on this node.",
                "Ask the LDAP administrator.",
            )
        return self._tokens.issue(
            user.name, roles, issued_by="directory", lifetime=self._token_lifetime
        )
