"""The terms of a draft that do not come from its request: inherited ones and derived ones."""

from typing import Any

from fedledger_node.learning.families import FAMILIES, list_membership_visible_plans
from fedledger_registry.replay.policy import Policy

# Release 0.1 copied its default bounds into every policy. They do not fit today's trainers.
_RELEASE_1_DEFAULT_BOUNDS = {
    "batches": (1, 200),
    "cells": (64, 127),
    "components": (1, 1024),
    "depth": (1, 12),
    "iterations": (1, 100),
    "min_hessian": (5, 1e6),
    "min_rows": (20, 1e9),
    "prototype_rows": (10, 1e6),
    "prototypes": (1, 1024),
    "steps": (1, 200),
    "trees": (1, 1000),
    "width": (1, 512),
}


def get_inherited_terms(amended: Policy) -> dict[str, Any]:
    """Return the terms that an amendment of `amended` keeps unless its request sets them.

    Of a policy from release 0.1, the bounds that equal that release's defaults are omitted, so
    that today's defaults replace them. Bounds that its signers chose are kept.
    """
    terms = amended.model_dump()
    if amended.membership_visible:
        del terms["membership_visible"]  # It is derived again, from the new families and modes.
    if amended.hub_ranks_splits is None:
        terms["bounds"] = {
            name: bound
            for name, bound in amended.bounds.items()
            if (bound.min, bound.max) != _RELEASE_1_DEFAULT_BOUNDS.get(name)
        }
    return terms


def add_derived_terms(policy: Policy) -> Policy:
    """Return `policy` with the disclosures that its families and modes need.

    `membership_visible` is left as it is if the request has set it.
    """
    if policy.membership_visible is None and list_membership_visible_plans(policy):
        policy = policy.model_copy(update={"membership_visible": True})
    hub_ranks_splits = (
        len(policy.participants) > 1
        and policy.epsilon is None
        and "joint" in policy.modes
        and any(name in FAMILIES and FAMILIES[name].selects_splits for name in policy.families)
    )
    return policy.model_copy(update={"hub_ranks_splits": hub_ranks_splits})
