"""The policy: an agreement's terms, as the JSON document that its participants sign."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator, model_validator

from fedledger_registry.errors import ConflictError
from fedledger_registry.statements.values import Hex32, Name
from fedledger_registry.storage.documents import VersionedDocument

MIN_SECURE_ROSTER_SIZE = 3
"""The smallest roster for which a secure sum hides each bank's contribution from the others."""

MAX_BLUR = 16
"""The upper limit of `Policy.blur`."""

DEFAULT_MAX_ROUNDS_ON_SAME_ROWS = 2
"""The default of `Policy.max_rounds_on_same_rows`. Repeated rounds average the noise away."""

_RELEASE_1_MAX_ROUNDS_ON_SAME_ROWS = 20  # Its signers agreed to no limit, and may be past today's.

_Identifier = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]


class Bound(BaseModel):
    """The inclusive range of a parameter."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    min: float
    max: float

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        return self


class Policy(VersionedDocument):
    """The terms of a sharing agreement."""

    subject = "policy"
    omits_unset_keys = True

    model: Name
    participants: tuple[Name, ...] = Field(min_length=1)
    """The participants' member names, which never change."""
    task: Hex32
    """The digest of the task."""
    families: tuple[_Identifier, ...] = Field(default=("boosted_trees",), min_length=1)
    modes: tuple[_Identifier, ...] = Field(default=("joint",), min_length=1)
    aggregations: tuple[_Identifier, ...] = ()
    """The aggregations allowed besides the secure sum: robust rules, or `homomorphic`."""
    require_homomorphic: bool | None = None
    """Whether every round that computes a sum must use homomorphic aggregation."""
    bounds: dict[_Identifier, Bound] = Field(default_factory=dict)
    blur: float = Field(default=1.0, ge=0, le=MAX_BLUR)
    """The minimum noise multiplier of a plan."""
    epsilon: float | None = Field(default=None, ge=0.01, le=1000)
    """The differential privacy budget of all rounds. If unset, rounds need not be private."""
    delta: float | None = Field(default=None, ge=1e-12, le=1e-3)
    colluders: int | None = Field(default=None, ge=1)
    """The number of participants that can collude without weakening the privacy guarantee."""
    rows_per_card: int | None = Field(default=None, ge=1, le=10_000)
    """The maximum rows used per card. If set, the privacy unit is a card, not a transaction."""
    updates_visible: bool = False
    """Whether participants may see each other's individual updates."""
    membership_visible: bool | None = None
    """Whether a plan may show participants that a row which they know was trained on.

    It is unset if no allowed plan does so, and in a policy from release 0.1.
    """
    hub_ranks_splits: bool | None = None
    """Whether the hub may rank blinded split candidates, which a joint tree round needs.

    It is unset only in a policy from release 0.1, whose signers did not agree to that.
    """
    round_quorum: int | None = Field(default=None, ge=1)
    """The minimum roster size. The default is all participants."""
    max_rounds: int = Field(default=100, ge=1, lt=2**24)
    max_rounds_on_same_rows: int | None = Field(default=None, ge=1, lt=2**24)
    """The most non-private rounds, under all agreements, in which a bank uses the same rows."""
    promotion_quorum: int | None = Field(default=None, ge=1)
    """The votes needed to promote, roll back or revoke. The default is a majority."""
    pull: Literal["participants", "members"] = "participants"
    """Who may download the versions trained under the agreement."""
    expires: AwareDatetime

    @field_validator("expires")
    @classmethod
    def _truncate_to_utc_seconds(cls, expires: datetime) -> datetime:
        if not 1970 < expires.year < 9999:
            raise ValueError("the year must lie between 1970 and 9999")
        return expires.astimezone(UTC).replace(microsecond=0)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        participant_count = len(self.participants)
        if len(set(self.participants)) < participant_count:
            raise ValueError("a participant is listed twice")
        if max(self.effective_round_quorum, self.effective_promotion_quorum) > participant_count:
            raise ValueError(f"a quorum is above the {participant_count} participants")
        if (
            self.effective_round_quorum < min(participant_count, MIN_SECURE_ROSTER_SIZE)
            and not self.updates_visible
        ):
            raise ValueError(f"a round_quorum below {MIN_SECURE_ROSTER_SIZE} needs updates_visible")
        if self.require_homomorphic and not self.allows_homomorphic:
            raise ValueError("require_homomorphic needs homomorphic among the aggregations")
        if self.epsilon is None and (self.delta or self.colluders or self.rows_per_card):
            raise ValueError("delta, colluders and rows_per_card need epsilon")
        if self.epsilon and not (self.delta and self.colluders):
            raise ValueError("epsilon needs delta and colluders")
        if participant_count > 1 and (self.colluders or 0) >= self.effective_round_quorum:
            raise ValueError(
                f"colluders must be fewer than the round_quorum, {self.effective_round_quorum}"
            )
        return self

    @property
    def allows_homomorphic(self) -> bool:
        """Whether a plan may use homomorphic aggregation."""
        return "homomorphic" in self.aggregations

    @property
    def effective_round_quorum(self) -> int:
        """`round_quorum`, with its default applied."""
        return self.round_quorum or len(self.participants)

    @property
    def effective_promotion_quorum(self) -> int:
        """`promotion_quorum`, with its default applied."""
        return self.promotion_quorum or len(self.participants) // 2 + 1

    @property
    def effective_max_rounds_on_same_rows(self) -> int:
        """`max_rounds_on_same_rows`, or else its default or `max_rounds`, whichever is lower."""
        is_release_1 = self.hub_ranks_splits is None
        limit = (
            _RELEASE_1_MAX_ROUNDS_ON_SAME_ROWS if is_release_1 else DEFAULT_MAX_ROUNDS_ON_SAME_ROWS
        )
        return self.max_rounds_on_same_rows or min(limit, self.max_rounds)

    def check_plan(
        self,
        family: str,
        mode: str,
        parameters: Mapping[str, object],
        aggregation: str | None = None,
    ) -> None:
        """Check that these terms allow a training plan.

        Args:
            family: The plan's model family.
            mode: The plan's training mode.
            parameters: All of the plan's parameters, including those left at their defaults.
            aggregation: The plan's aggregation, or `None` for the secure sum.

        Raises:
            ConflictError: The policy does not allow one of the values.
        """
        choices = [("family", family, self.families), ("mode", mode, self.modes)]
        if aggregation is not None:
            choices.append(("aggregation", aggregation, self.aggregations))
        remedy = "Change the plan, or amend the agreement."
        for key, choice, allowed_choices in choices:
            if choice not in allowed_choices:
                allowed = ", ".join(allowed_choices) or "none"
                cause = f"The agreement does not allow the {key} {choice!r}; it allows {allowed}."
                raise ConflictError(cause, remedy)
        ranges = [(name, bound.min, bound.max) for name, bound in self.bounds.items()]
        for name, minimum, maximum in (*ranges, ("blur", self.blur, float("inf"))):
            value = parameters.get(name, minimum)
            if not (isinstance(value, int | float) and minimum <= value <= maximum):
                raise ConflictError(
                    f"The agreement allows {name} from {minimum:g} to {maximum:g}, not {value!r}.",
                    remedy,
                )
