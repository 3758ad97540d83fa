"""The evidence format: a ZIP archive, and the encoding of the files in it.

Archives are built and read in memory. Nothing is extracted to disk.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping

from fedledger_registry.canonical import encode_canonical_json
from fedledger_registry.errors import IntegrityError, InvalidInputError, TooLargeError
from fedledger_registry.ledger.consortium import Genesis
from fedledger_registry.replay.state import State
from fedledger_registry.statements.codec import CODECS, HEADER_FIELDS, to_word
from fedledger_registry.statements.signed import (
    Domain,
    LedgerRecord,
    SignedStatement,
    UnsignedStatement,
)
from fedledger_registry.statements.values import Hex32, encode_text
from fedledger_registry.storage.documents import VersionedDocument
from fedledger_registry.storage.evidence_files import get_policy_file_name

MAX_BYTES = 512 << 20
"""The limit on the archive's size, and on the total uncompressed size of its files."""
MAX_FILES = 10_000

_MAX_LINE_BYTES = 1 << 18
_CENTRAL_DIRECTORY_SIGNATURE = b"PK\x01\x02"
_NO_TRANSACTION = "0x" + "0" * 64
_CODECS_BY_TYPE_NAME = {codec.kind.type_name: codec for codec in CODECS.values()}
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)
_PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, RecursionError, InvalidInputError)


class EvidenceManifest(VersionedDocument):
    """The digests of the archive's other files. The seal signs the manifest's own digest."""

    subject = "evidence's manifest"

    consortium: Genesis
    head: Hex32
    files: dict[str, Hex32]


def pack_archive(files: Mapping[str, bytes]) -> bytes:
    """Return a deterministic ZIP archive of `files`, which maps names to contents.

    Raises:
        TooLargeError: The files exceed `MAX_FILES` or `MAX_BYTES`.
    """
    check_limits(len(files), sum(map(len, files.values())))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def unpack_archive(content: bytes) -> dict[str, bytes]:
    """Return the files of the untrusted ZIP archive `content`, by name.

    Raises:
        TooLargeError: The archive exceeds `MAX_FILES` or `MAX_BYTES`.
        IntegrityError: The archive is corrupt, or has a duplicate file name.
    """
    # zipfile parses the whole central directory at once, so its entry count is estimated first.
    # The count is halved because the signature can also occur in the files' data.
    check_limits(content.count(_CENTRAL_DIRECTORY_SIGNATURE) // 2, len(content))
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = archive.infolist()
            check_limits(len(entries), sum(entry.file_size for entry in entries))
            files = {entry.filename: _read_entry(archive, entry) for entry in entries}
    except _ZIP_ERRORS as error:
        raise IntegrityError("The evidence is not a ZIP file, or is corrupt.") from error
    if len(files) < len(entries):
        raise IntegrityError("The evidence contains two files with the same name.")
    return files


def check_limits(file_count: int, total_bytes: int) -> None:
    """Raise `TooLargeError` if `file_count` or `total_bytes` exceeds the limits of an archive."""
    if file_count > MAX_FILES or total_bytes > MAX_BYTES:
        raise TooLargeError(
            f"The evidence exceeds the limit of {MAX_FILES:,} files and {MAX_BYTES >> 20} MiB."
        )


def build_policy_files(state: State) -> dict[str, bytes]:
    """Return a readable copy of each agreement's policy in `state`, by file name."""
    return {
        get_policy_file_name(agreement.id): encode_text(agreement.terms.policy)
        for agreement in state.agreements.values()
    }


def encode_signed_statements(statements: Iterable[SignedStatement]) -> bytes:
    """Encode `statements` as canonical JSON Lines, the format of the seal file."""
    return b"".join(encode_canonical_json(_to_document(signed)) + b"\n" for signed in statements)


def encode_records(records: Iterable[LedgerRecord]) -> bytes:
    """Encode `records` as canonical JSON Lines, each with its timestamp and transaction hash."""
    documents = (
        _to_document(record.signed) | {"time": record.time, "transaction": record.transaction}
        for record in records
    )
    return b"".join(encode_canonical_json(document) + b"\n" for document in documents)


def parse_records(source_name: str, content: bytes, domain: Domain) -> Iterator[LedgerRecord]:
    """Parse the output of `encode_records` or `encode_signed_statements`.

    Signatures are not verified.

    Args:
        source_name: The name of the source in error messages.
        content: The JSON Lines.
        domain: The EIP-712 domain of the statements.

    Yields:
        One record for each line. A missing timestamp or transaction hash is zero.

    Raises:
        IntegrityError: A line is too long or is not a valid statement.
    """
    file = io.BytesIO(content)
    for line_number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
        try:
            record = _parse_record(line, domain)
        except _PARSE_ERRORS:
            raise IntegrityError(
                f"Line {line_number} of {source_name} is not a valid statement."
            ) from None
        yield record


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    # A header can understate the size. zipfile bounds the decompressed output only for these two
    # methods, and only if `read` is given a size.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile
    with archive.open(entry) as file:
        return file.read(entry.file_size + 1)


def _to_document(signed: SignedStatement) -> dict[str, object]:
    unsigned = signed.payload
    return {name: getattr(unsigned, name) for name in HEADER_FIELDS} | {
        "kind": unsigned.statement.type_name,
        "fields": vars(unsigned.statement),
        "signature": signed.signature.hex(),
    }


def _parse_record(line: bytes, domain: Domain) -> LedgerRecord:
    document = json.loads(line)
    codec = _CODECS_BY_TYPE_NAME[document["kind"]]
    # A round trip through the wire encoding validates and normalizes each field.
    statement = codec.decode(*codec.encode(codec.kind(**document["fields"])))
    time = document.get("time", 0)
    transaction = document.get("transaction", _NO_TRANSACTION)
    header = {name: document[name] for name in HEADER_FIELDS}
    # The other values are encoded only to validate them.
    to_word("time", "uint40", time)
    to_word("transaction", "bytes32", transaction.removeprefix("0x"))
    for name, solidity_type in HEADER_FIELDS.items():
        to_word(name, solidity_type, header[name])
    signed = SignedStatement(
        UnsignedStatement(domain, statement, **header), bytes.fromhex(document["signature"])
    )
    return LedgerRecord(signed, time, transaction)
