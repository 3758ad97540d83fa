"""The check that a new name cannot be mistaken for another.

The contracts accept names that differ only in their spaces, and a ledger that holds such names must
still replay. The check therefore applies only where a node creates a name.
"""

from collections.abc import Collection

from fedledger_registry.errors import InvalidInputError


def require_distinct_name(subject: str, name: str, existing_names: Collection[str]) -> None:
    """Check that `name` is one of `existing_names`, or is displayed unlike any of them.

    Args:
        subject: What `name` identifies, such as "model", for the error message.
        name: The name to create or use.
        existing_names: The names that are in use.

    Raises:
        InvalidInputError: `name` is new and has trailing or repeated spaces, or differs only by
            such spaces from an existing name.
    """
    if name in existing_names:
        return
    if name != (normalized := _normalize_spaces(name)):
        raise InvalidInputError(
            f"The {subject} name {name!r} has trailing or repeated spaces.", f"Use {normalized!r}."
        )
    for existing_name in existing_names:
        if _normalize_spaces(existing_name) == name:
            raise InvalidInputError(
                f"The {subject} name {name!r} differs only in spaces from {existing_name!r}.",
                "Use that name, or one that is clearly different.",
            )


def _normalize_spaces(name: str) -> str:
    return " ".join(name.split())
