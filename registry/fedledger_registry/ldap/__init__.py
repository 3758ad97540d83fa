"""An LDAP client over verified TLS, which authenticates users and looks up member keys."""

import unicodedata


def normalize_user_name(name: str) -> str:
    """Normalize the Unicode form, case and whitespace of `name`, as LDAP's matching rules do."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
