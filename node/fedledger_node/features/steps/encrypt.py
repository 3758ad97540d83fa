"""Steps that replace a value with a keyed pseudonym. Equal values get equal pseudonyms."""

import hmac
from typing import Literal

from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from fedledger_node.data.columns import Column
from fedledger_node.data.schema import TEXT_KINDS
from fedledger_node.features.frame import StepFrame, derive_subkey
from fedledger_node.features.steps.base import ColumnKinds, ColumnStep


class EncryptStep(ColumnStep):
    """Encrypts text with AES-SIV, which is deterministic, so card history is preserved."""

    step: Literal["encrypt"]

    keyed = True
    input_kinds = TEXT_KINDS
    output_kind = "identifier"

    def derive(self, frame: StepFrame) -> Column:
        """Return the hex ciphertexts, prefixed with `x` so that spreadsheets keep them as text."""
        cipher = AESSIV(derive_subkey(frame.key, "encrypt"))
        return frame.get_text(self.of).map(
            lambda value: "x" + cipher.encrypt(value.encode(), None).hex()
        )


def decrypt(value: str, key: str) -> str:
    """Return the plaintext of a `value` that the `encrypt` step encrypted with the hex `key`.

    Raises:
        cryptography.exceptions.InvalidTag: `key` is wrong, or `value` was modified.
    """
    return AESSIV(derive_subkey(key, "encrypt")).decrypt(bytes.fromhex(value[1:]), None).decode()


class TokenStep(ColumnStep):
    """Replaces text with an irreversible token. The key's holder can still test guesses."""

    step: Literal["token"]

    keyed = True
    input_kinds = TEXT_KINDS

    def get_output_columns(self, kinds: ColumnKinds) -> ColumnKinds:
        """Return the output column, which has the kind of the input."""
        return {self.name or self.of: kinds[self.of]}

    def derive(self, frame: StepFrame) -> Column:
        """Return the first 128 bits of each value's HMAC-SHA256, in hex and prefixed with `t`."""
        key = derive_subkey(frame.key, "token")
        return frame.get_text(self.of).map(
            lambda value: "t" + hmac.digest(key, value.encode(), "sha256")[:16].hex()
        )
