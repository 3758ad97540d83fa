"""An agreement as plain text, for the people who sign it."""

from difflib import unified_diff

from fedledger_node.features.task import Task
from fedledger_node.learning.families import list_membership_visible_plans
from fedledger_registry.replay.policy import Policy


def format_policy(policy: Policy) -> str:
    """Return `policy` with one clause on each line, so that a diff shows whole clauses."""
    participant_count = len(policy.participants)
    reuse_limit = policy.effective_max_rounds_on_same_rows
    privacy_unit = "transaction"
    if policy.rows_per_card:
        privacy_unit = f"card, of which at most {policy.rows_per_card} rows are used"
    clauses = [
        f"Model: {policy.model}",
        f"Participants: {', '.join(policy.participants)}",
        f"Task: {policy.task}",
        f"Families: {', '.join(policy.families)}",
        f"Modes: {', '.join(policy.modes)}",
        f"Aggregations besides the masked sum: {', '.join(policy.aggregations) or 'none'}",
        *(["Every sum must be homomorphically encrypted."] * bool(policy.require_homomorphic)),
        *(
            f"A plan may set {name} from {bound.min:.15g} to {bound.max:.15g}."
            for name, bound in sorted(policy.bounds.items())
        ),
        f"Totals are blurred by at least {policy.blur:.15g}."
        if policy.blur
        else "Totals may be EXACT: a participant can read single rows' values from them.",
        f"The privacy budget of all rounds is epsilon {policy.epsilon}, delta {policy.delta}, for "
        f"one {privacy_unit}, against any {policy.colluders} of the participants together."
        if policy.epsilon
        else "No differential privacy is required.",
        "Each bank's update may be VISIBLE to the other participants."
        if policy.updates_visible
        else "Participants see sums only, never one bank's update.",
        *(
            ["With two participants, each can read the other's part of a sum."]
            * (participant_count == 2)
        ),
        *_list_membership_clauses(policy),
        *_list_split_selection_clauses(policy),
        f"A round needs {policy.effective_round_quorum} of the {participant_count} participants.",
        f"At most {policy.max_rounds} rounds may be proposed.",
        *(
            [
                f"A bank uses nearly the same rows in at most {reuse_limit} rounds, counted over "
                "all of its agreements. Each repetition averages more of the noise away."
            ]
            * (participant_count > 1 and not policy.epsilon)
        ),
        f"{policy.effective_promotion_quorum} of the {participant_count} participants promote, "
        "roll back or revoke a version.",
        "Every member, present or future, may pull the versions."
        if policy.pull == "members"
        else "Only the participants may pull the versions.",
        f"It expires on {policy.expires:%Y-%m-%d at %H:%M:%S} UTC.",
    ]
    return "\n".join(clauses) + "\n"


def _list_membership_clauses(policy: Policy) -> list[str]:
    """Return what the term `membership_visible` discloses, and in which plans, if it is set."""
    if not policy.membership_visible:
        return []
    plans = [f"{family} in {mode} mode" for family, mode in list_membership_visible_plans(policy)]
    return [
        "Membership may be VISIBLE: a participant that knows a transaction may be able to tell "
        f"that another bank trained on it. The plans that show this: {', '.join(plans) or 'none'}."
    ]


def _list_split_selection_clauses(policy: Policy) -> list[str]:
    """Return what each party learns in a joint tree round, if `policy` allows such a round."""
    if not policy.hub_ranks_splits:
        return []
    clauses = [
        "In a joint round of boosted trees, a forest or a single tree, the hub ranks blinded split "
        "candidates. Participants get only each winning split and its noisy totals.",
        "For each tree node, the hub sees the candidates' noisy gains, up to a secret scale and in "
        "a secret order, with no feature or threshold.",
    ]
    if not policy.blur:
        clauses.append(
            "In a plan with blur 0 nothing is blinded: the hub sees every candidate's EXACT sums."
        )
    if policy.allows_homomorphic:
        clauses.append(
            "In a homomorphic plan the split candidates are masked but NOT encrypted, because the "
            "hub must compare them."
        )
    return [
        *clauses,
        "The hub and any one participant together see the noisy histograms, which reveal single "
        "rows. So the hub's operator must NOT be a participant.",
        "A participant that lies about its own part can steer which split is opened, and so read "
        "the noisy totals of splits that it chooses.",
    ]


def format_agreement(policy: Policy, task: Task | None) -> str:
    """Return the clauses of `policy`, followed by `task` without its secret category key."""
    if task is None:
        return format_policy(policy) + "\nThis node cannot get the task.\n"
    public_task = task.model_copy(update={"category_key": None})
    return f"{format_policy(policy)}\nThe task:\n{public_task.to_toml()}"


def format_diff(old_text: str, new_text: str, old_name: str, new_name: str) -> str:
    """Return a unified diff of two agreements' texts, or a sentence saying that they are equal.

    Args:
        old_text: The text to compare against.
        new_text: The changed text.
        old_name: The label of `old_text` in the diff's header.
        new_name: The label of `new_text` in the diff's header.
    """
    old_lines = old_text.splitlines(keepends=True)
    new_lines = new_text.splitlines(keepends=True)
    diff = "".join(unified_diff(old_lines, new_lines, old_name, new_name, n=1))
    return diff or "They have the same terms.\n"
