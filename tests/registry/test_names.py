"""The check of new names."""

import pytest

from fedledger_registry.errors import InvalidInputError
from fedledger_registry.names import require_distinct_name


@pytest.mark.parametrize(
    ("name", "existing_names"), [("fraud ", []), ("card  fraud", []), ("fraud", ["fraud "])]
)
def test_new_name_that_differs_only_in_spaces_is_rejected(name, existing_names):
    with pytest.raises(InvalidInputError, match="spaces"):
        require_distinct_name("model", name, existing_names)


@pytest.mark.parametrize("name", ["fraud", "fraud ", "card fraud"])
def test_existing_or_distinct_name_is_accepted(name):
    assert require_distinct_name("model", name, ["fraud", "fraud "]) is None
