"""Authenticating users and looking up member keys in an LDAP directory."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from fedledger_registry.errors import InvalidInputError, UnavailableError, build_missing_extra_error
from fedledger_registry.ldap import normalize_user_name
from fedledger_registry.ldap.settings import LdapSettings

try:
    # A dynamic import makes type checking independent of whether the extra is installed.
    ldap = import_module("ldap")
    escape_filter_chars = import_module("ldap.filter").escape_filter_chars
except ImportError as error:
    raise build_missing_extra_error(
        "ldap", "Signing in through a directory needs python-ldap."
    ) from error

_TIMEOUT_SECONDS = 5
_NO_ATTRIBUTES = "1.1"  # RFC 4511, section 4.5.1.8


@dataclass(frozen=True)
class LdapUser:
    """An authenticated user.

    Attributes:
        name: The canonical name, which is the same for every variant that the directory accepts.
        groups: The distinguished names of the user's groups, normalized by `normalize_dn`.
    """

    name: str
    groups: frozenset[str]


def normalize_dn(dn: str) -> str:
    """Normalize the distinguished name `dn`, or raise `InvalidInputError` if it is malformed."""
    try:
        return normalize_user_name(ldap.dn.dn2str(ldap.dn.str2dn(dn)))
    except ldap.DECODING_ERROR as error:
        raise InvalidInputError(f"{dn!r} is not a distinguished name.") from error


class LdapClient:
    """A thread-safe LDAP client, which opens a connection for each call."""

    def __init__(self, settings: LdapSettings) -> None:
        """Validate `settings` and read the service account's password, without connecting."""
        self._settings = settings
        normalize_dn(settings.base)
        password_file = settings.bind_password_file
        self._password = password_file.read_text().rstrip("\r\n") if password_file else ""
        if bool(settings.bind_dn) != bool(self._password):
            raise InvalidInputError(
                "The directory's bind_dn and a non-empty bind_password_file must be set together."
            )

    def authenticate(self, name: str, password: str) -> LdapUser | None:
        """Verify `password` by binding as the user `name`.

        Returns:
            The user, or None if `name` is unknown or ambiguous or `password` is wrong.

        Raises:
            UnavailableError: The directory cannot be reached or searched.
        """
        # With an empty password, a server binds anonymously and reports success.
        if not password or not (name := normalize_user_name(name)):
            return None
        attribute = self._settings.name_attribute
        with self._connect() as connection:
            entries = self._search(connection, attribute, name, [attribute, "memberOf"])
            if len(entries) != 1:
                return None
            dn, values = entries[0]
            names = [normalize_user_name(value) for value in values.get(attribute.lower(), [])]
            if name not in names:  # A looser server-side match would bypass the rate limit.
                return None
            try:
                connection.simple_bind_s(dn, password)
            except ldap.INVALID_CREDENTIALS, ldap.INAPPROPRIATE_AUTH, ldap.UNWILLING_TO_PERFORM:
                return None
        return LdapUser(min(names), frozenset(map(normalize_dn, values.get("memberof", []))))

    def has_key(self, address: str) -> bool:
        """Return whether an entry's `key_attribute` equals the signing `address`."""
        with self._connect() as connection:
            return bool(
                self._search(connection, self._settings.key_attribute, address, [_NO_ATTRIBUTES])
            )

    def _search(
        self, connection: Any, attribute: str, value: str, returned_attributes: list[str]
    ) -> list[tuple[str, dict[str, list[str]]]]:
        query = f"({attribute}={escape_filter_chars(value)})"
        results = connection.search_s(
            self._settings.base, ldap.SCOPE_SUBTREE, query, returned_attributes
        )
        return [
            (dn, {key.lower(): list(map(bytes.decode, values)) for key, values in entry.items()})
            for dn, entry in results
            if dn is not None  # A referral has no distinguished name.
        ]

    @contextmanager
    def _connect(self) -> Iterator[Any]:
        settings = self._settings
        connection = None
        try:
            connection = ldap.initialize(settings.url)
            connection.timeout = _TIMEOUT_SECONDS
            for option, value in self._iter_options():
                connection.set_option(option, value)
            if settings.url.startswith("ldap://"):
                connection.start_tls_s()
            connection.simple_bind_s(settings.bind_dn or "", self._password)
            yield connection
        except (ldap.LDAPError, ValueError) as error:
            detail = error.args[0] if error.args else None
            reason = detail.get("desc") if isinstance(detail, dict) else type(error).__name__
            raise UnavailableError(
                f"The directory at {settings.url} cannot be used ({reason}).",
                "Check its address, that its certificate is trusted, and the search account.",
            ) from error
        finally:
            if connection is not None:
                with suppress(ldap.LDAPError):
                    connection.unbind_s()

    def _iter_options(self) -> Iterator[tuple[int, object]]:
        """Yield per-connection options, which neither ldap.conf nor the environment can weaken."""
        yield ldap.OPT_REFERRALS, 0
        yield ldap.OPT_NETWORK_TIMEOUT, _TIMEOUT_SECONDS
        yield ldap.OPT_TIMEOUT, _TIMEOUT_SECONDS
        yield ldap.OPT_X_TLS_REQUIRE_CERT, ldap.OPT_X_TLS_DEMAND
        yield ldap.OPT_X_TLS_PROTOCOL_MIN, ldap.OPT_X_TLS_PROTOCOL_TLS1_2
        if ca_file := self._settings.ca or ssl.get_default_verify_paths().cafile:
            yield ldap.OPT_X_TLS_CACERTFILE, str(ca_file)
        yield ldap.OPT_X_TLS_NEWCTX, 0  # This must be last, since it applies the TLS options.
