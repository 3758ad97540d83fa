"""The reasons for which the ledger rejects a statement, as Solidity errors and as messages.

The contract's error declarations are generated from this table, so a rejection has the same message
whether it comes from `replay` or from the chain. A key is the name of a Solidity error, and the
placeholders of its cause are that error's parameters, in order. Both are part of the ABI of
deployed contracts and must not change.
"""

import re

from fedledger_registry.errors import ConflictError, FedledgerError, ForbiddenError, TooLargeError

REVERT_REASONS: dict[str, tuple[type[FedledgerError], str, str]] = {
    "Malformed": (
        ConflictError,
        "The statement's type is unknown, or its fields do not match its type.",
        "",
    ),
    "BadSignature": (ForbiddenError, "The signature is not that of {account}.", ""),
    "AlreadyUsed": (ConflictError, "A statement with nonce {nonce} is already recorded.", ""),
    "Expired": (ConflictError, "The statement has expired.", "Check the clock, and sign it again."),
    "UnknownHead": (
        ConflictError,
        "The statement does not refer to a recent head of this ledger.",
        "Sign it again.",
    ),
    "TextTooLong": (
        TooLargeError,
        "A string field of {size} bytes exceeds the limit of {limit} bytes.",
        "",
    ),
    "BadName": (
        ConflictError,
        "The name is not valid.",
        "Use 1 to 64 ASCII letters, digits, spaces, dots, dashes or underscores.",
    ),
    "NotMember": (
        ForbiddenError,
        "{account} is not the key of an active member.",
        "Use a member's current key, or apply for membership.",
    ),
    "KeyTaken": (
        ConflictError,
        "The key {account} is in use, or has been used before.",
        "Generate a new key.",
    ),
    "NameTaken": (
        ConflictError,
        "A current or former member has that name.",
        "Apply under another name.",
    ),
    "NoApplication": (ConflictError, "{account} has no open application.", ""),
    "TooManyApplications": (
        ConflictError,
        "There have been {limit} applications since the membership last changed.",
        "Ask the members to pass any membership vote, such as `member replace-hub` for the "
        "current hub.",
    ),
    "ConsortiumFull": (
        ConflictError,
        "The consortium has admitted its limit of {limit} members.",
        "",
    ),
    "WrongStanding": (
        ConflictError,
        "The status of member {member} does not allow this action.",
        "Check the list of members.",
    ),
    "LastMember": (ConflictError, "The consortium must keep at least one active member.", ""),
    "StaleVote": (
        ConflictError,
        "The vote is for epoch {given}, but the current epoch is {current}.",
        "Review what changed, and vote again.",
    ),
    "AlreadyVoted": (ConflictError, "Member {member} has already voted for this proposal.", ""),
    "BadDate": (
        ConflictError,
        "The seal's date is ahead of the chain's clock.",
        "Check the clock.",
    ),
    "BadTerms": (
        ConflictError,
        "The agreement's participants, quorums, max_rounds or expiry are not valid.",
        "List active members only, and an expiry in the future.",
    ),
    "StewardsMissing": (
        ForbiddenError,
        "The model is governed by agreement {agreement}.",
        "Include every participant that has not withdrawn from it, or choose another model name.",
    ),
    "NotParticipant": (
        ForbiddenError,
        "Member {member} is not a participant of agreement {agreement}.",
        "",
    ),
    "NotProposed": (ConflictError, "Agreement {agreement} is not open for signing.", ""),
    "WrongPolicy": (
        ConflictError,
        "The digest is not that of the policy of agreement {agreement}.",
        "",
    ),
    "NotInForce": (
        ConflictError,
        "Agreement {agreement} is not in force.",
        "All its participants must have signed, and it must not have ended.",
    ),
    "RoundsSpent": (
        ConflictError,
        "Agreement {agreement} has used its {limit} rounds.",
        "Amend the agreement.",
    ),
    "BudgetSpent": (
        ConflictError,
        "Agreement {agreement} has only {left} millionths of its privacy budget left.",
        "Request a smaller share of the budget.",
    ),
    "BadDeadlines": (
        ConflictError,
        "The round's deadlines are not valid.",
        "They must be in the future, with join_deadline <= deadline <= the agreement's expiry.",
    ),
    "NotJoining": (ConflictError, "Round {round} is not open for joining.", ""),
    "AlreadyAnswered": (
        ConflictError,
        "Member {member} has already joined or declined round {round}.",
        "",
    ),
    "NotTraining": (
        ConflictError,
        "Round {round} is not training: its roster is still open, or it has ended.",
        "",
    ),
    "NotAwaited": (ConflictError, "Round {round} expects no result from member {member}.", ""),
    "EmptyDigest": (ConflictError, "A model's digest cannot be zero.", ""),
    "UnknownVersion": (ConflictError, "The model has no version {version} with that digest.", ""),
    "VersionRevoked": (ConflictError, "Version {version} is revoked.", ""),
    "NotAuthor": (
        ForbiddenError,
        "Version {version} is not a local version of member {member}.",
        "",
    ),
    "AlreadyShared": (
        ConflictError,
        "The hyperparameters of version {version} are already shared.",
        "",
    ),
    "NothingShared": (
        ConflictError,
        "No other member has shared hyperparameters for version {version}.",
        "",
    ),
    "NotGlobal": (ConflictError, "Version {version} is a local version, not a global version.", ""),
    "AlreadyChampion": (ConflictError, "The vote would not change the champion.", ""),
    "NeverChampion": (
        ConflictError,
        "Version {version} has never been the champion.",
        "Promote it instead.",
    ),
}
"""For each Solidity error: the exception class, the template of the cause, and the remedy."""


def get_error_parameters(error_name: str) -> dict[str, str]:
    """Return the Solidity type of each parameter of the error `error_name`, by parameter name."""
    _, cause, _ = REVERT_REASONS[error_name]
    names = re.findall(r"{(\w+)}", cause)
    return {name: "address" if name == "account" else "uint256" for name in names}


def build_revert_error(error_name: str, *arguments: object) -> FedledgerError:
    """Build the exception for the Solidity error `error_name` with its `arguments`."""
    error_class, cause, remedy = REVERT_REASONS[error_name]
    values = dict(zip(get_error_parameters(error_name), arguments, strict=True))
    return error_class(cause.format(**values), remedy)


def require(condition: object, error_name: str, *arguments: object) -> None:
    """Raise the error `error_name` with its `arguments` unless `condition` is true."""
    if not condition:
        raise build_revert_error(error_name, *arguments)
