"""Serializing requests whose values come from NumPy arrays, data frames or database drivers."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError

from fedledger_registry.errors import InvalidArgumentError

_JSON_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def serialize_request(request: BaseModel) -> bytes:
    """Return `request` as JSON.

    Raises:
        InvalidArgumentError: A value has no JSON representation.
    """
    try:
        return request.model_dump_json().encode()
    except PydanticSerializationError as error:
        raise InvalidArgumentError(f"The request cannot be sent as JSON. {error}") from None


def convert_record(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the transaction `record` with its scalars converted to Python's built-in types."""
    if not isinstance(record, Mapping) or _JSON_SCALAR_TYPES.issuperset(map(type, record.values())):
        return record
    return {name: _convert_scalar(value) for name, value in record.items()}


def _convert_scalar(value: Any) -> Any:
    """Convert a NumPy, pandas or `Decimal` scalar, and return any other `value` unchanged."""
    import numpy as np

    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()  # At "ns", `item` would return an integer.
    if isinstance(value, np.floating):
        return float(str(value))  # `item` would turn the float32 0.1 into 0.10000000149.
    if isinstance(value, np.bool_ | np.integer) and not isinstance(value, np.timedelta64):
        return value.item()
    if isinstance(value, Decimal):
        # pydantic would send a string, which a mapping with a decimal comma reads differently.
        return int(value) if value.is_finite() and value == int(value) else float(value)
    # `pandas.NaT` is a `datetime` that is unequal to itself. pandas is not a dependency.
    if (isinstance(value, datetime) and value != value) or type(value).__name__ == "NAType":
        return None
    return value
