"""The node's side of encrypted scoring, which has the weights but not the secret key."""

import secrets
from functools import cached_property
from typing import Any

import numpy as np

from fedledger_node.federation.seal_bindings import api
from fedledger_node.schemas.encrypted import MAX_BODY_BYTES, Layout
from fedledger_node.serving.encrypted.circuit import (
    SCORE_SLOT_NOISE,
    UNUSED_SLOT_NOISE,
    Circuit,
    select_scheme,
)
from fedledger_node.serving.encrypted.context import CkksContext, CkksPublicKeys
from fedledger_node.serving.encrypted.evaluators import ColumnLayoutEvaluator, RowLayoutEvaluator
from fedledger_registry.errors import ConflictError, InvalidInputError


class CkksScorer:
    """Evaluates `predictor` on CKKS ciphertexts.

    Raises:
        ConflictError: CKKS cannot evaluate `predictor`, or its keys would exceed the request limit.
    """

    def __init__(self, predictor: object) -> None:
        self._circuit = Circuit.from_predictor(predictor)
        self.context = CkksContext(select_scheme(self._circuit))
        if self.context.key_bytes > MAX_BODY_BYTES:
            raise ConflictError(
                f"The model's depth does not fit: a client's keys would take "
                f"{self.context.key_bytes:,} bytes, and the limit is {MAX_BODY_BYTES:,}.",
                "Train it with fewer or narrower layers.",
            )

    def score(self, keys: CkksPublicKeys, layout: Layout, request: bytes) -> bytes:
        """Compute the encrypted log-odds of encrypted rows.

        Args:
            keys: The client's public keys.
            layout: The layout of the rows in the ciphertexts.
            request: The serialized input ciphertexts.

        Returns:
            One serialized ciphertext, which only the owner of `keys` can decrypt.

        Raises:
            InvalidInputError: `request` has the wrong length or holds invalid ciphertexts.
        """
        inputs = self.context.parse_inputs(request, layout)
        evaluator = self._row_evaluator if layout is Layout.ROWS else self._column_evaluator
        try:
            result = evaluator.evaluate(inputs, keys)
            bias_and_noise = self._encrypt_bias_and_noise(keys, layout, result.scale)
            self.context.evaluator.add_inplace(result, bias_and_noise)
        except RuntimeError as error:  # SEAL raises this if two ciphertexts cancel, for example.
            raise InvalidInputError(f"The ciphertexts cannot be evaluated: {error}.") from None
        return self.context.serialize_result(result)

    @cached_property
    def _row_evaluator(self) -> RowLayoutEvaluator:
        return RowLayoutEvaluator(self._circuit, self.context)

    @cached_property
    def _column_evaluator(self) -> ColumnLayoutEvaluator:
        return ColumnLayoutEvaluator(self._circuit, self.context)

    def _encrypt_bias_and_noise(self, keys: CkksPublicKeys, layout: Layout, scale: float) -> Any:
        """Return a fresh encryption of the output bias plus noise, to rerandomize a result.

        Without it, the result would be a deterministic function of the weights and of values that
        the client knows, and its unused slots would reveal the noise of the computation.
        """
        context = self.context
        row_count = context.scheme.get_rows_per_request(layout)
        noise = np.frombuffer(secrets.token_bytes(8 * context.scheme.degree), np.int64) / 2.0**63
        slots = UNUSED_SLOT_NOISE * noise.view(np.complex128)
        slots.real[:row_count] = self._circuit.bias + SCORE_SLOT_NOISE * noise[: 2 * row_count : 2]
        plaintext = context.encode(slots, context.levels[-1], scale)
        ciphertext = api.Ciphertext()
        api.Encryptor(context.seal_context, keys.public_key).encrypt(plaintext, ciphertext)
        return ciphertext
