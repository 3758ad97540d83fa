"""Steps that make a column less identifying by generalizing, perturbing or removing it."""

import ipaddress
import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from pydantic import Field, model_validator

from fedledger_node.data.columns import Column, to_numbers, to_timestamps
from fedledger_node.data.schema import ALL_KINDS, NUMBER_KINDS, TEXT_KINDS, TableSchema
from fedledger_node.features.frame import StepFrame, derive_subkey
from fedledger_node.features.steps.base import AllowedKinds, ColumnKinds, ColumnStep, Step
from fedledger_node.statistics.arrays import FloatArray
from fedledger_registry.errors import InvalidInputError

_POLARS_INTERVALS = {"hour": "1h", "day": "1d", "week": "1w", "month": "1mo", "year": "1y"}


def _round_down(values: FloatArray, width: float) -> FloatArray:
    # Without the epsilon, floating-point error would round 0.3 down to 0.2 at a width of 0.1.
    return np.round(np.floor(values / width + 1e-9) * width, 10)


class BucketStep(ColumnStep):
    """Discretizes a number, by a fixed `width` or by explicit `edges`."""

    step: Literal["bucket"]
    width: float | None = Field(None, gt=0)
    edges: tuple[float, ...] = ()

    input_kinds = NUMBER_KINDS
    output_kind = "number"

    @model_validator(mode="after")
    def _validate_buckets(self) -> Self:
        if (self.width is None) == (not self.edges):
            raise ValueError("set either width or edges")
        if list(self.edges) != sorted(set(self.edges)):
            raise ValueError("edges must be strictly increasing")
        return self

    def derive(self, frame: StepFrame) -> Column:
        """Return each value rounded down to `width`, or the count of `edges` at or below it."""
        values = frame.get_numbers(self.of)
        if self.width:
            return _round_down(values, self.width)
        return np.where(np.isnan(values), np.nan, np.searchsorted(self.edges, values, "right"))


class DateStep(ColumnStep):
    """Truncates a timestamp to the start of its hour, day, week, month or year."""

    step: Literal["date"]
    to: Literal["hour", "day", "week", "month", "year"]

    input_kinds = ("timestamp",)
    output_kind = "timestamp"

    def derive(self, frame: StepFrame) -> Column:
        """Return the timestamps, truncated in the schema's time zone."""
        times = to_timestamps(frame.get_numbers(self.of))
        local_times = times.dt.convert_time_zone(frame.schema.time_zone)
        return to_numbers(local_times.dt.truncate(_POLARS_INTERVALS[self.to]))


class IpPrefixStep(ColumnStep):
    """Replaces an IP address with its network prefix."""

    step: Literal["ip_prefix"]
    bits: int = Field(24, ge=0, le=32)
    bits_v6: int = Field(48, ge=0, le=128)

    input_kinds = TEXT_KINDS
    output_kind = "category"

    def derive(self, frame: StepFrame) -> Column:
        """Return each address's network in CIDR notation.

        Raises:
            InvalidInputError: A value is not an IP address.
        """
        column = frame.get_text(self.of)

        def to_network(value: str) -> str:
            try:
                address = ipaddress.ip_address(value)
            except ValueError:
                index = np.argmax(column.codes == column.names.index(value))
                row_number = 1 + (index if frame.row_indices is None else frame.row_indices[index])
                raise InvalidInputError(
                    f"Row {row_number}, column '{self.of}': not an IP address.",
                    "Correct it or empty it.",
                ) from None
            address = getattr(address, "ipv4_mapped", None) or address
            prefix_length = self.bits if address.version == 4 else self.bits_v6
            return str(ipaddress.ip_network((address.packed, prefix_length), strict=False))

        return column.map(to_network)


class PositionStep(Step):
    """Snaps coordinates to the centre of their grid cell. One degree is up to 111 km."""

    step: Literal["position"]
    of: tuple[str, str]
    """The latitude and longitude columns, which are replaced."""
    degrees: float = Field(1.0, gt=0)

    def get_input_columns(self, schema: TableSchema) -> AllowedKinds:
        """Return the two coordinate columns."""
        return dict.fromkeys(self.of, NUMBER_KINDS)

    def get_output_columns(self, kinds: ColumnKinds) -> ColumnKinds:
        """Return the two coordinate columns."""
        return dict.fromkeys(self.of, "number")

    def apply(self, frame: StepFrame) -> dict[str, Column]:
        """Return the coordinates of each row's cell centre."""
        return {
            name: _round_down(frame.get_numbers(name), self.degrees) + self.degrees / 2
            for name in self.of
        }


class NoiseStep(ColumnStep):
    """Adds approximately Gaussian noise to a number.

    The noise is a function of the key and the row, so repeated runs cannot be averaged.
    """

    step: Literal["noise"]
    deviation: float = Field(gt=0)
    relative: bool = False
    """Whether `deviation` is a fraction of the value."""

    keyed = True
    input_kinds = NUMBER_KINDS
    output_kind = "number"

    def derive(self, frame: StepFrame) -> Column:
        """Return the values plus noise, with AES of each row's fingerprint as the randomness."""
        key = derive_subkey(frame.key, f"noise {self.of} {self.name}")[:32]
        blocks = np.repeat(frame.fingerprints, 2).astype("<u8").tobytes()
        random_bytes = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(blocks)
        # A sum of eight uniform variates is nearly normal, and needs no `log` or `cos`.
        sums = np.frombuffer(random_bytes, "<u2").reshape(-1, 8).sum(axis=1, dtype=np.int64)
        noise = (sums - 4 * 0xFFFF) * (self.deviation / (0x10000 * math.sqrt(8 / 12)))
        values = frame.get_numbers(self.of)
        return np.asarray(values * (1 + noise) if self.relative else values + noise, np.float64)


class RemoveStep(Step):
    """Removes the columns `of`."""

    step: Literal["remove"]
    of: tuple[str, ...] = Field(min_length=1)

    def get_input_columns(self, schema: TableSchema) -> AllowedKinds:
        """Return the columns to remove, which may have any kind."""
        return dict.fromkeys(self.of, ALL_KINDS)

    def get_output_columns(self, kinds: ColumnKinds) -> ColumnKinds:
        """Return no columns."""
        return {}

    def apply(self, frame: StepFrame) -> dict[str, Column]:
        """Return no columns; `run_step` does the removal."""
        return {}

    def get_dropped_columns(self) -> Sequence[str]:
        """Return the columns to remove."""
        return self.of
