"""The plan of a round: a declarative document that says what the banks train."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, JsonValue, ValidationError

from fedledger_node.differential_privacy.programs import PRIVATE_PROGRAMS, get_private_program
from fedledger_node.learning.averaging.robust import ROBUST_RULES, get_robust_rule
from fedledger_node.learning.families import get_family, list_membership_visible_plans
from fedledger_node.learning.family import Params
from fedledger_node.model.ensemble import ENSEMBLE, MAX_MEMBERS
from fedledger_registry.errors import ConflictError, InvalidInputError, NewerFormatError
from fedledger_registry.replay.policy import MIN_SECURE_ROSTER_SIZE, Bound, Policy
from fedledger_registry.statements.kinds import TOTAL_BUDGET
from fedledger_registry.storage.documents import VersionedDocument

HOMOMORPHIC = "homomorphic"
"""The value of `Plan.aggregation` that encrypts every sum with BFV."""

_DEFAULT_STEPS_BOUND = (1, 200)

_VersionNumber = Annotated[int, Field(ge=1, lt=2**32)]


class DifferentReleaseError(ConflictError):
    """A round was proposed by a node whose training protocol differs from this node's."""

    def __init__(self, proposer_release: Literal["an earlier", "a later"]) -> None:
        super().__init__(
            f"The round was proposed by a node of {proposer_release} release of Fedledger, whose "
            "training protocol differs from this node's.",
            "Upgrade the hub and all nodes to the same release, and propose the round again.",
        )


class Plan(VersionedDocument):
    """The model family, mode and parameters of a round. A plan holds data and never code.

    Attributes:
        format: The version of this document and of the training protocol. Raise it whenever nodes
            of two releases would send different vectors for one plan.
        family: The name of the model family.
        mode: Whether the banks train one model from sums, or average locally trained models.
        parameters: The family's training parameters.
        aggregation: The name of a robust rule that replaces the row-weighted mean, or
            `HOMOMORPHIC` to encrypt every sum.
        start: The published version from which averaging continues.
        members: The published versions that form an ensemble.
        evaluate: Whether the round ends with a joint evaluation on the banks' holdout rows.
        budget: The fraction of the agreement's differential privacy budget that the round spends.
    """

    subject = "plan"
    omits_unset_keys = True
    migrations = (dict,)  # Format 2 has the same keys as format 1, and another protocol.

    format: Literal[2] = 2  # type: ignore[assignment]
    family: str
    mode: Literal["joint", "averaged"]
    parameters: dict[str, JsonValue]
    aggregation: str | None = None
    start: _VersionNumber | None = None
    members: tuple[_VersionNumber, ...] = Field((), max_length=MAX_MEMBERS)
    evaluate: bool = False
    budget: float | None = Field(None, ge=0.001, le=1)

    @classmethod
    def create(
        cls,
        family: str,
        mode: str,
        parameters: Mapping[str, object],
        aggregation: str | None = None,
        start: int | None = None,
        members: Sequence[int] = (),
        evaluate: bool = False,
        budget: float | None = None,
    ) -> Self:
        """Create a validated plan. The arguments are the attributes that `Plan` documents.

        The plan stores every parameter, including defaults, so that nodes of different releases
        train the same model.

        Raises:
            InvalidInputError: A field or parameter is invalid, or the fields contradict each other.
        """
        params = _parse_parameters(family, mode, budget, parameters)
        fields = {
            "family": family,
            "mode": mode,
            "parameters": params.model_dump(mode="json"),
            "aggregation": aggregation,
            "start": start,
            "members": members,
            "evaluate": evaluate,
            "budget": budget,
        }
        try:
            plan = cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidInputError.from_validation_error("The plan", error) from None
        plan._check_consistency()
        return plan

    @classmethod
    def from_proposal(cls, content: str) -> Self:
        """Parse the plan `content` of a round that this node is asked to join.

        Raises:
            DifferentReleaseError: The plan is for another version of the training protocol.
            InvalidInputError: `content` is not a plan.
        """
        try:
            plan = cls.from_bytes(content.encode())
        except NewerFormatError:
            raise DifferentReleaseError("a later") from None
        if json.loads(content).get("format") != plan.format:
            raise DifferentReleaseError("an earlier")
        return plan

    def inherit_defaults(self, policy: Policy, explicit_names: Iterable[str]) -> Self:
        """Return a copy in which the parameters that were left at their defaults follow `policy`.

        `blur` becomes the agreement's, and a default outside a bound becomes that bound.

        Args:
            policy: The terms of the round's agreement.
            explicit_names: The parameters that the proposer set, which are not changed.
        """
        parameters = dict(self.parameters)
        for name in parameters.keys() - explicit_names:
            value = policy.blur if name == "blur" else parameters[name]
            if (bound := policy.bounds.get(name)) and isinstance(value, float):
                value = min(max(value, bound.min), bound.max)
            elif bound and type(value) is int:
                value = min(max(value, math.ceil(bound.min)), math.floor(bound.max))
            parameters[name] = value
        return self.model_copy(update={"parameters": parameters})

    @property
    def params(self) -> Params:
        """`parameters`, parsed into the parameter class of the family or its private program."""
        return _parse_parameters(self.family, self.mode, self.budget, self.parameters)

    @property
    def budget_units(self) -> int:
        """`budget` in the ledger's integer units."""
        return round((self.budget or 0) * TOTAL_BUDGET)

    @property
    def source_versions(self) -> tuple[int, ...]:
        """The published versions that the round reads: `start` or `members`."""
        return (self.start,) if self.start else self.members

    @property
    def robust_rule(self) -> str | None:
        """The name of the robust rule, or None if `aggregation` is not one."""
        return None if self.aggregation == HOMOMORPHIC else self.aggregation

    @property
    def updates_visible(self) -> bool:
        """Whether the members see each bank's individual update."""
        return self.robust_rule is not None or self._merges_models

    def check_hub_disclosure(self, policy: Policy, agreement_id: int) -> None:
        """Check that the signers of `policy` agreed to what the hub sees in a round of this plan.

        Raises:
            ConflictError: The hub would rank split candidates, and agreement `agreement_id` does
                not say so.
        """
        if (
            len(policy.participants) > 1
            and not policy.hub_ranks_splits
            and self.family in policy.families
            and self.mode in policy.modes
            and self.mode == "joint"
            and not (policy.epsilon or self.family == ENSEMBLE)
            and get_family(self.family).selects_splits
        ):
            raise ConflictError(
                f"In a joint round of {self.family} the hub ranks blinded split candidates, and "
                f"the signers of agreement {agreement_id} have not agreed to that disclosure.",
                f"Run `fedledger agreement amend {agreement_id}`, and have every participant read "
                "and sign the amendment.",
            )

    def check_against(self, policy: Policy) -> None:
        """Check that this plan is consistent, and that the agreement's `policy` allows it.

        Raises:
            InvalidInputError: The plan is inconsistent, or needs an extra that is not installed.
            ConflictError: `policy` does not allow the plan.
        """
        self._check_consistency()
        if (policy.epsilon is None) != (self.budget is None):
            raise ConflictError(
                "A plan states a budget if, and only if, its agreement sets epsilon.",
                "Give the share of the privacy budget that this round may spend, up to 1."
                if policy.epsilon
                else "Leave out the budget.",
            )
        if policy.require_homomorphic and self.aggregation != HOMOMORPHIC and not self.members:
            raise ConflictError(
                "The agreement requires that every sum is homomorphically encrypted.",
                f"Propose the round with the aggregation {HOMOMORPHIC!r}.",
            )
        if self.evaluate and (
            self.members or policy.effective_round_quorum < MIN_SECURE_ROSTER_SIZE
        ):
            raise ConflictError(
                "A joint evaluation needs a round that trains, with at least "
                f"{MIN_SECURE_ROSTER_SIZE} banks.",
                "Leave out evaluate. Each bank can still evaluate the version by itself.",
            )
        bounds = get_default_bounds([self.family]) | policy.bounds
        policy.model_copy(update={"bounds": bounds}).check_plan(
            self.family, self.mode, self.params.model_dump(exclude_none=True), self.aggregation
        )
        if self.updates_visible and not policy.updates_visible and len(policy.participants) > 1:
            raise ConflictError(
                "This plan shows each bank's update to the members, and the agreement does not "
                "say that updates are visible.",
                "Use joint mode, or agree on updates_visible.",
            )
        # A visible update shows more than a total does, and has a term of its own.
        if (
            (self.family, self.mode) in list_membership_visible_plans(policy)
            and not self.updates_visible
            and not policy.membership_visible
        ):
            raise ConflictError(
                f"In {self.mode} mode, {self.family} can show members that a known row was trained "
                "on, and the agreement does not say that membership is visible.",
                "Choose another family or mode, or run `fedledger agreement amend` with "
                "--membership-visible.",
            )
        if self.aggregation == HOMOMORPHIC:
            # The import reports a missing extra before the round starts.
            import_module("fedledger_node.federation.seal_bindings")

    @property
    def _merges_models(self) -> bool:
        """Whether the round merges the banks' models instead of averaging their parameters."""
        return self.mode == "averaged" and get_family(self.family).merges_models

    def _check_consistency(self) -> None:
        if self.budget and (self.robust_rule or self.source_versions):
            raise InvalidInputError("A private round takes no robust rule and no earlier version.")
        if self.family == ENSEMBLE:
            if len(set(self.members)) < max(len(self.members), 2) or self.mode != "joint":
                raise InvalidInputError(
                    "An ensemble needs joint mode and two or more different versions.",
                    "Name them as its members.",
                )
        elif self.members:
            raise InvalidInputError(f"Only the family {ENSEMBLE!r} has members.")
        elif self.mode not in get_family(self.family).modes:
            raise InvalidInputError(f"{self.family} has no {self.mode} mode.")

        if self.mode == "joint":
            # A family whose joint mode is itself repeated averaging defaults to several steps.
            params = self.params
            sets_steps = params.steps > 1 and type(params).model_fields["steps"].default == 1
            averaged_options = {
                "aggregation": self.robust_rule,
                "start": self.start,
                "steps": sets_steps,
            }
            for name, is_set in averaged_options.items():
                if is_set:
                    raise InvalidInputError(
                        f"{name} belongs to averaged mode.", "Omit it, or set mode to 'averaged'."
                    )
        if self.robust_rule is not None:
            get_robust_rule(self.robust_rule)
            if self._merges_models:
                raise InvalidInputError(
                    f"The banks' {self.family} models are merged into an ensemble and not "
                    f"averaged, so the robust rule {self.robust_rule!r} does not apply.",
                    "Leave out the aggregation, or choose a family whose parameters are averaged.",
                )


def get_default_bounds(families: Iterable[str]) -> dict[str, Bound]:
    """Return the default bounds on the parameters of `families` that affect privacy or cost.

    An agreement can override each of them. Its bounds apply by name to all its families, so a
    parameter is omitted if the families that have it differ in its bound. `Plan.check_against`
    then applies the bound of the plan's own family.
    """
    ranges: defaultdict[str, set[tuple[float, float] | None]] = defaultdict(set)
    for params_type in map(_get_params_type, families):
        limits = {"steps": _DEFAULT_STEPS_BOUND} | params_type.usual_bounds
        for name in params_type.model_fields:
            ranges[name].add(limits.get(name))
    return {
        name: Bound(min=limit[0], max=limit[1])
        for name, (limit, *others) in ranges.items()
        if limit and not others
    }


def check_policy_names(policy: Policy, bounded_parameters: Iterable[str]) -> None:
    """Check the spelling of the modes, aggregations and bounded parameters of an agreement.

    A bound on a misspelled parameter would look like a limit but have no effect.

    Args:
        policy: The agreement's policy.
        bounded_parameters: The names of the parameters that the agreement bounds.

    Raises:
        InvalidInputError: A name is unknown.
    """
    params_types = [_get_params_type(family) for family in policy.families]
    if policy.epsilon:
        params_types += [
            program.params
            for (family, _), program in PRIVATE_PROGRAMS.items()
            if family in policy.families
        ]
    parameters = sorted({name for params_type in params_types for name in params_type.model_fields})
    for subject, names, known in (
        ("mode", policy.modes, get_args(Plan.model_fields["mode"].annotation)),
        ("aggregation", policy.aggregations, [*ROBUST_RULES, HOMOMORPHIC]),
        ("parameter", bounded_parameters, parameters),
    ):
        if unknown := sorted(set(names) - set(known)):
            raise InvalidInputError(
                f"There is no {subject} {unknown[0]!r}.", f"Choose from {', '.join(known)}."
            )


def _get_params_type(family: str) -> type[Params]:
    return Params if family == ENSEMBLE else get_family(family).params


def _parse_parameters(
    family: str, mode: str, budget: float | None, parameters: Mapping[str, object]
) -> Params:
    params_type = _get_params_type(family)
    if budget:
        params_type = get_private_program(family, mode).params
    if unknown := sorted(parameters.keys() - params_type.model_fields.keys()):
        raise InvalidInputError(
            f"{family} has no parameter {unknown[0]!r}.",
            f"Choose from {', '.join(params_type.model_fields)}.",
        )
    try:
        return params_type.model_validate(parameters)
    except ValidationError as error:
        raise InvalidInputError.from_validation_error(f"A parameter of {family}", error) from None
