"""The client's side of encrypted scoring, which has the secret key but not the weights."""

from collections.abc import Callable

import numpy as np

from fedledger_node.features.rows import Matrix
from fedledger_node.federation.seal_bindings import api
from fedledger_node.learning.sums import clip_features
from fedledger_node.schemas.encrypted import MAX_BODY_BYTES, Layout, Scheme
from fedledger_node.serving.encrypted.context import CkksContext
from fedledger_node.statistics.arrays import Doubles

_MAX_ROW_LAYOUT_REQUESTS = 8  # This many cost about as much as one request in the column layout.


class CkksClient:
    """Encrypts features and decrypts log-odds with a new secret key that never leaves this object.

    Raises:
        InvalidInputError: `scheme` is invalid, or gives less than 128-bit security.
    """

    def __init__(self, scheme: Scheme) -> None:
        self.context = CkksContext(scheme)
        self._key_generator = api.KeyGenerator(self.context.seal_context)
        secret_key = self._key_generator.secret_key()
        self._encryptor = api.Encryptor(self.context.seal_context, secret_key)
        self._decryptor = api.Decryptor(self.context.seal_context, secret_key)

    def generate_public_keys(self) -> bytes:
        """Generate and serialize the public keys that the node needs for evaluation."""
        return self.context.serialize_keys(self._key_generator)

    def compute_log_odds(
        self, features: Matrix, send_request: Callable[[Layout, bytes], bytes]
    ) -> Doubles:
        """Score any number of rows, choosing the cheaper layout for each request.

        Args:
            features: The matrix to score, in the shape (features, rows).
            send_request: Sends one request in the given layout and returns the node's response.

        Returns:
            The log-odds of each row.
        """
        scheme = self.context.scheme
        result = np.empty(features.shape[1])
        column_request_fits = self.context.get_request_size(Layout.COLUMNS) <= MAX_BODY_BYTES
        max_row_layout_rows = _MAX_ROW_LAYOUT_REQUESTS * scheme.get_rows_per_request(Layout.ROWS)
        start = 0
        while remaining := len(result) - start:
            is_large = remaining > max_row_layout_rows
            layout = Layout.COLUMNS if is_large and column_request_fits else Layout.ROWS
            end = start + min(remaining, scheme.get_rows_per_request(layout))
            response = send_request(layout, self.encrypt(features[:, start:end], layout))
            result[start:end] = self.decrypt(response)[: end - start].real
            start = end
        return result

    def encrypt(self, features: Matrix, layout: Layout) -> bytes:
        """Return one request in `layout` for `features`, in the shape (features, rows).

        The values are clipped first, because one that is out of range would corrupt every row.
        """
        context = self.context
        scheme = context.scheme
        feature_count, row_count = features.shape
        limits = np.array(scheme.limits)
        inputs = clip_features(np.ascontiguousarray(features), np.arange(row_count), limits)
        slots = np.zeros((scheme.padded_input_count, scheme.get_rows_per_request(layout)))
        slots[:feature_count, :row_count] = inputs / limits[:, None]
        vectors = list(slots[:feature_count])
        if layout is Layout.ROWS:
            slots = np.tile(slots, (scheme.positions // scheme.padded_input_count, 1))
            vectors = [
                np.roll(slots, -i, 0).ravel()
                for i in range(scheme.get_ciphertexts_per_request(layout))
            ]
        scale = 2.0**scheme.input_bits
        plaintexts = (context.encode(vector, context.levels[0], scale) for vector in vectors)
        ciphertexts = map(self._encryptor.encrypt_symmetric, plaintexts)
        return b"".join(map(context.serialize_input, ciphertexts))

    def decrypt(self, response: bytes) -> np.ndarray[tuple[int], np.dtype[np.complex128]]:
        """Return all slots of `response`. The real parts of the first are the rows' log-odds."""
        plaintext = api.Plaintext()
        self._decryptor.decrypt(self.context.parse_result(response), plaintext)
        return np.array(self.context.encoder.decode_complex(plaintext), np.complex128)
