"""The connection and search settings of an LDAP directory."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from fedledger_registry.settings_file import SettingsFile

AttributeName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9-]*$")]


class LdapSettings(SettingsFile):
    """The keys of an LDAP settings file."""

    url: Annotated[str, Field(pattern=r"^ldaps?://[A-Za-z0-9.:\[\]_-]+/?$")]
    """`ldaps://` uses TLS from the start, and `ldap://` always uses StartTLS."""
    base: str
    """The distinguished name of the search base."""
    ca: Path | None = None
    """A private CA certificate, trusted instead of the system's."""
    bind_dn: str | None = None
    """The service account for searches. Without one, searches are anonymous."""
    bind_password_file: Path | None = None
    name_attribute: AttributeName = "uid"
    """The attribute with a user's sign-in name. It is `sAMAccountName` in Active Directory."""
    key_attribute: AttributeName = "description"
    """The attribute with the address of a member's signing key."""
