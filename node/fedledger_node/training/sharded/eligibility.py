"""Which tasks and plans give an identical model when a bank's rows are split among workers."""

from dataclasses import dataclass

from fedledger_node.features.steps.derive import PcaStep
from fedledger_node.features.steps.encrypt import EncryptStep, TokenStep
from fedledger_node.features.steps.history import HistoryStep
from fedledger_node.features.task import Task
from fedledger_node.learning.families import FAMILIES
from fedledger_node.training.plan import Plan
from fedledger_registry.replay.policy import Policy


@dataclass(frozen=True)
class PartitionPass:
    """One partitioning of the rows, and the history features that it computes correctly.

    Attributes:
        key: The column by whose hash the rows are partitioned, or None for any partitioning.
        feature_names: The features that then have the same values as from the whole table.
    """

    key: str | None
    feature_names: tuple[str, ...]


def get_unshardable_reason(task: Task, plan: Plan | None = None) -> str | None:
    """Return why `task` and `plan` must run in one process, or None if they can be sharded."""
    if not select_partition_passes(task):
        return "a history feature cannot be computed from a partitioning by one column"
    if task.sampling and task.sampling.method == "near_miss":
        return "NearMiss compares each row with all of the bank's frauds"
    if plan is None or plan.members:
        return None
    if plan.budget:
        return "a private round draws its noise between its sums"
    if plan.mode != "joint":
        return "averaged mode fits one model to all of the bank's rows"
    if not FAMILIES[plan.family].shardable:
        return f"{plan.family} sums floating-point values, whose rounding depends on the partitions"
    return None


def can_shard(policy: Policy) -> bool:
    """Return whether the agreement's `policy` allows any plan that can run on workers."""
    has_shardable_family = any(
        family.shardable for name, family in FAMILIES.items() if name in policy.families
    )
    return has_shardable_family and "joint" in policy.modes and not policy.epsilon


def select_partition_passes(task: Task) -> list[PartitionPass] | None:
    """Greedily choose partitionings that together compute every history feature of `task`.

    Returns:
        The passes, or None if no single column is a valid partition key for some feature. The
        first is by card if `task.counts_cards`, and otherwise covers the most features.
    """
    pending = _find_partition_keys(task)
    if not all(pending.values()):
        return None

    def rank_key(key: str) -> tuple[int, bool, bool, str]:
        feature_count = sum(key in keys for keys in pending.values())
        return feature_count, key == task.card, task.columns[key] == "identifier", key

    selected: list[PartitionPass] = []
    required_key = task.card if task.counts_cards else None
    while pending or required_key:
        key = required_key or max(set[str]().union(*pending.values()), key=rank_key)
        required_key = None
        names = tuple(name for name, keys in pending.items() if key in keys)
        selected.append(PartitionPass(key, names))
        pending = {name: keys for name, keys in pending.items() if key not in keys}
    return selected or [PartitionPass(None, ())]


def _find_partition_keys(task: Task) -> dict[str, set[str]]:
    """Map each history-dependent feature to the columns on which all of its source rows agree."""
    column_kinds = dict(task.columns)
    # For each column that is an injective function of an input column, that input column.
    source_columns = {name: name for name in task.columns}
    column_keys: dict[str, set[str]] = {}
    pca_input_keys: dict[str, set[str]] = {}
    for step in task.steps:
        input_keys = {
            name: column_keys[name] for name in step.get_input_columns(task) if name in column_keys
        }
        if isinstance(step, PcaStep):
            pca_input_keys |= {f"{step.name}:{name}": keys for name, keys in input_keys.items()}
            continue
        constraints = list(input_keys.values())
        if isinstance(step, HistoryStep):
            constraints.append({source_columns[name] for name in step.by if name in source_columns})
        # Only these two steps are injective. Any other may map different values to one.
        source = source_columns.get(step.of) if isinstance(step, TokenStep | EncryptStep) else None
        outputs = step.get_output_columns(column_kinds)
        column_kinds |= outputs
        for name, kind in outputs.items():
            source_columns.pop(name, None)
            column_keys.pop(name, None)
            if source:
                source_columns[name] = source
            if constraints:
                # Category codes are local to a partition, so they cannot move between passes.
                column_keys[name] = set.intersection(*constraints) if kind == "number" else set()
    return pca_input_keys | {
        spec.name: column_keys[spec.name] for spec in task.features if spec.name in column_keys
    }
