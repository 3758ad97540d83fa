"""The manifest of a snapshot, which is an immutable version of a data set."""

import hmac
from typing import Self

from pydantic import AwareDatetime, Field

from fedledger_node.data.cells import TableSource
from fedledger_node.data.documents import FrozenModel
from fedledger_node.data.mapping import Mapping
from fedledger_node.data.schema import ColumnResolver, LabelledSchema
from fedledger_node.data.signatures import HEX_32_BYTES_PATTERN, FileSignature
from fedledger_registry.canonical import compute_sha256, encode_canonical_json
from fedledger_registry.storage.documents import VersionedDocument


class SourceFile(FrozenModel):
    """A file from which a snapshot was created."""

    name: str
    digest: str = Field(pattern=HEX_32_BYTES_PATTERN)
    signature: FileSignature | None


class Snapshot(VersionedDocument):
    """A table of transactions or, if `parent` is set, that snapshot plus a batch of late labels."""

    subject = "snapshot"

    files: tuple[SourceFile, ...]
    mapping: Mapping
    shown: Mapping = Field(default_factory=Mapping)
    """The date order and decimal separator that were detected in the files or, where these do not
    determine them, in the data set's earlier files."""
    parent: str | None = Field(pattern=HEX_32_BYTES_PATTERN)
    rows: int
    columns: tuple[str, ...]
    unmatched: int = 0
    """The number of labels whose id matches no transaction of the data set."""
    table_digest: str = Field(pattern=HEX_32_BYTES_PATTERN)
    """The digest of the table's first Parquet part."""
    further_parts: tuple[str, ...] = ()
    """The digests of the table's remaining Parquet parts."""
    salt: str = Field(pattern=HEX_32_BYTES_PATTERN, repr=False)
    created: AwareDatetime

    @property
    def digest(self) -> str:
        """The digest of the files, mapping and parent. It is unsalted, so it is never published."""
        mapping = self.mapping.model_dump(mode="json", exclude_defaults=True)
        file_digests = [file.digest for file in self.files]
        return compute_sha256(encode_canonical_json([file_digests, mapping, self.parent]))

    @property
    def commitment(self) -> str:
        """The HMAC-SHA256 of the digest, keyed with the salt. Release 0.1 joined rounds with it."""
        return hmac.digest(bytes.fromhex(self.salt), bytes.fromhex(self.digest), "sha256").hex()

    def compute_round_commitment(self, round_id: int, holdout_fraction: float) -> str:
        """Return the commitment to these rows, without their holdout, for the round `round_id`.

        Without the salt, nobody can tell whether two rounds' commitments are to the same rows.
        """
        message = f"{self.digest} {round_id} {holdout_fraction:.15g}".encode()
        return hmac.digest(bytes.fromhex(self.salt), message, "sha256").hex()

    @property
    def scoring_mapping(self) -> Mapping:
        """The mapping plus the detected formats, for parsing single transactions like the files."""
        detected = {key: value for key, value in self.shown if getattr(self.mapping, key) is None}
        return self.mapping.model_copy(update=detected)

    @property
    def source(self) -> TableSource:
        """The source that names the snapshot's files in error messages."""
        return TableSource(" + ".join(file.name for file in self.files))

    def with_default_formats(self, formats: Mapping) -> Self:
        """Return a copy whose `shown` takes each format that was not detected from `formats`."""
        shown = formats.model_copy(update=self.shown.model_dump(exclude_defaults=True))
        return self.model_copy(update={"shown": shown})

    def get_column_indices(self, schema: LabelledSchema) -> list[int]:
        """Return the indices of the columns that `schema` reads.

        Raises:
            InvalidInputError: A column that `schema` requires is missing.
        """
        resolver = ColumnResolver(self.columns, self.source.name)
        selected_names = {
            *map(resolver.require, schema.columns),
            *map(resolver.find, schema.source_names),
            *map(resolver.find, schema.raw_names),
        }
        return [index for index, name in enumerate(self.columns) if name in selected_names]
