"""The migrations of versioned JSON documents."""

import json
from typing import Literal

import pytest

from fedledger_registry.errors import InvalidInputError, NewerFormatError, NotFoundError
from fedledger_registry.storage.documents import VersionedDocument


def convert_euros_to_cents(document):
    return {"cents": 100 * document["euros"]}


def add_currency(document):
    return document | {"currency": "EUR"}


class Payment(VersionedDocument):
    subject = "payment file"
    migrations = (convert_euros_to_cents, add_currency)

    format: Literal[3] = 3
    cents: int
    currency: str


@pytest.mark.parametrize(
    "document",
    [
        {"euros": 2},
        {"format": 1, "euros": 2},
        {"format": 2, "cents": 200},
        {"format": 3, "cents": 200, "currency": "EUR"},
    ],
)
def test_every_version_loads_as_current_without_rewriting_the_file(tmp_path, document):
    path = tmp_path / "payment.json"
    path.write_text(content := json.dumps(document))
    assert Payment.load(path).to_bytes() == b'{"cents":200,"currency":"EUR","format":3}'
    assert path.read_text() == content


def test_newer_version_is_rejected_by_name_before_schema_validation():
    cause = "The payment file has format version 4; this release reads 3"
    with pytest.raises(NewerFormatError, match=cause):
        Payment.from_bytes(b'{"format": 4, "new_key": 1}')


@pytest.mark.parametrize(
    "content",
    [
        b"{",
        b"[]",
        b'{"format": 0}',
        b'{"format": "two"}',
        b'{"format": 2, "cents": "many"}',
        b'{"format": 2, "cents": NaN}',
        b'{"format": 1}',
        b'{"format": 1, "euros": null}',
    ],
)
def test_invalid_document_of_any_version_raises_invalid_input_error(content):
    with pytest.raises(InvalidInputError, match="The payment file is not valid"):
        Payment.from_bytes(content)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(NotFoundError, match=r"no payment file at .*missing\.json"):
        Payment.load(tmp_path / "missing.json")
