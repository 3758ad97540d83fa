"""The task: the columns, steps and features on which the members agree."""

import secrets
from functools import cached_property
from typing import Any, Literal, Self

import polars as pl
import tomli_w
from pydantic import Field, field_validator, model_validator

from fedledger_node.data.cells import parse_categories
from fedledger_node.data.documents import Duration, FrozenModel
from fedledger_node.data.schema import MAX_COLUMNS, LabelledSchema
from fedledger_node.features.frame import derive_subkey
from fedledger_node.features.rows import MAX_CATEGORIES
from fedledger_node.features.steps import AnyStep
from fedledger_node.features.steps.base import ColumnKinds, validate_steps
from fedledger_node.features.steps.derive import TimePartStep
from fedledger_registry.canonical import compute_sha256, encode_canonical_json

Scaling = Literal["none", "min_max", "standard", "log", "rank"]
Imputation = Literal["none", "median", "mean", "zero"]
CategoryEncoding = Literal["code", "ordinal", "one_hot"]
NumberEncoding = Literal["plain", "cyclic", "bins"]


class FeatureSpec(FrozenModel):
    """One input of the model. An unset field takes the default of the model family."""

    name: str
    encode: CategoryEncoding | NumberEncoding | None = None
    scale: Scaling | None = None
    impute: Imputation | None = None
    categories: tuple[str, ...] = Field((), max_length=MAX_CATEGORIES - 1)
    """The categories that the model file may contain in plaintext. If empty, values are hashed."""
    period: float | None = Field(None, gt=0)
    """The period of a cyclic number. The output of a `time_part` step has a default period."""
    bins: int = Field(16, ge=2, le=MAX_CATEGORIES)

    @field_validator("categories")
    @classmethod
    def _normalize_categories(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not names:
            return names
        normalized = tuple(parse_categories(pl.Series(names, dtype=pl.String)))
        if None in normalized or len(set(normalized)) < len(normalized):
            raise ValueError("a category is empty or a duplicate (letter case is ignored)")
        return normalized


class UnderSampling(FrozenModel):
    """The under-sampling of the legitimate rows of the training set."""

    method: Literal["random", "near_miss"]
    ratio: float = Field(1.0, gt=0)
    """The number of legitimate rows to keep per fraud."""


class Task(LabelledSchema):
    """The columns to read, the steps that derive more columns, and the model's features."""

    subject = "task"

    format: Literal[1] = 1
    category_key: str | None = Field(None, pattern=r"^[0-9a-f]{64}$", repr=False)
    """A random secret of the members. It keys the category hashes and salts the task's digest."""
    label_delay: Duration | None = None
    """The time that labels take to arrive. More recent rows are excluded from training."""
    unlabelled: Literal["skip", "genuine"] = "skip"
    """Whether an unlabelled row older than `label_delay` is skipped or counts as legitimate."""
    steps: tuple[AnyStep, ...] = Field((), max_length=256)
    features: tuple[FeatureSpec, ...] = Field(min_length=1, max_length=MAX_COLUMNS)
    sampling: UnderSampling | None = None

    @field_validator("features", mode="before")
    @classmethod
    def _expand_feature_shorthand(cls, features: object) -> object:
        if not isinstance(features, list | tuple):
            return features
        return [{"name": feature} if isinstance(feature, str) else feature for feature in features]

    @model_validator(mode="after")
    def _validate_features(self) -> Self:
        if self.label_delay and not self.time:
            raise ValueError("label_delay: requires time to be set")
        if self.unlabelled == "genuine" and not self.label_delay:
            raise ValueError("unlabelled: 'genuine' requires label_delay to be set")
        seen: set[str] = set()
        for index, feature in enumerate(self.features):
            error = "is a duplicate" if feature.name in seen else self._find_feature_error(feature)
            if error:
                raise ValueError(f"features.{index}: '{feature.name}' {error}")
            seen.add(feature.name)
        return self

    def _find_feature_error(self, feature: FeatureSpec) -> str | None:
        kind = self.kinds.get(feature.name)
        if kind is None:
            return f"is not a column or a step's output; choose from {list(self.kinds)}"
        if kind == "identifier":
            return "is an identifier, which cannot be a feature"
        if kind == "timestamp" or feature.name == self.time:
            return "is an absolute time; derive its hour or an age with a step"
        if kind == "number":
            if feature.categories or feature.encode in ("code", "ordinal", "one_hot"):
                return "is a number; to encode it as a category, list it as one under columns"
            if feature.encode == "cyclic" and not self.get_period(feature):
                return "needs a period to be cyclic"
        elif feature.encode in ("plain", "cyclic", "bins"):
            return "is a category; encode it as code, ordinal or one_hot"
        return None

    @cached_property
    def kinds(self) -> ColumnKinds:
        """The kind of every column that exists after the last step."""
        return validate_steps(self, self.steps)

    @property
    def needs_key(self) -> bool:
        """Whether scoring requires the category key."""
        return any(map(self.is_hashed, self.features)) or any(step.keyed for step in self.steps)

    def get_period(self, feature: FeatureSpec) -> float | None:
        """Return the period of `feature`, or `None` if it is not cyclic."""
        default_periods = {
            step.name or step.of: step.period
            for step in self.steps
            if isinstance(step, TimePartStep)
        }
        return feature.period or default_periods.get(feature.name)

    @property
    def counts_cards(self) -> bool:
        """Whether fitting needs each row's card, to count the cards that have a hashed name."""
        return bool(self.card) and any(map(self.is_hashed, self.features))

    def is_hashed(self, feature: FeatureSpec) -> bool:
        """Return whether `feature` is a category without declared values, and so is hashed."""
        return self.kinds[feature.name] == "category" and not feature.categories

    def with_key(self, key: str | None = None) -> Self:
        """Return a copy whose category key is `key`, or else the current key, or else a new key."""
        category_key = key or self.category_key or secrets.token_hex(32)
        return self.model_validate(self.to_document() | {"category_key": category_key})

    def to_document(self) -> dict[str, Any]:
        """Return the task as a JSON object. Defaults are omitted, so new options keep digests."""
        return {"format": self.format} | self.model_dump(mode="json", exclude_defaults=True)

    def to_toml(self) -> str:
        """Return the task as TOML. A feature without settings is written as its name."""
        fields = self.to_document()
        fields["features"] = [
            feature if len(feature) > 1 else feature["name"] for feature in fields["features"]
        ]
        return tomli_w.dumps(fields)

    def to_canonical_json(self) -> bytes:
        """Return the task as canonical JSON, which is the input of its digest."""
        return encode_canonical_json(self.to_document())

    def compute_digest(self) -> str:
        """Return the digest that an agreement records.

        Raises:
            InvalidInputError: The task has no category key, so its digest could be guessed.
        """
        derive_subkey(self.category_key, "digest")  # Raises if there is no key.
        return compute_sha256(self.to_canonical_json())
