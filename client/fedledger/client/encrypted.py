"""Client for encrypted scoring, in which the node sees neither the rows nor their scores."""

from itertools import count
from typing import TYPE_CHECKING

from fedledger.client.base import BINARY_CONTENT_TYPE, LONG_TIMEOUT_SECONDS, Resource, build_path
from fedledger_node.schemas.encrypted import KeysInfo, Layout, Offer
from fedledger_registry.errors import NotFoundError, RateLimitError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.retry import Backoff, retry_call

if TYPE_CHECKING:
    import polars as pl

    from fedledger_node.statistics.arrays import Doubles

# Together, the delays exceed the one-minute window of the node's rate limit.
_THROTTLED_BACKOFF = Backoff(initial_delay=10, max_delay=10)
_MAX_THROTTLED_RETRIES = 7


class EncryptedResource(Resource):
    """`Client.encrypted`: scoring under CKKS homomorphic encryption."""

    def offer(self, model: str) -> Offer:
        """Return the feature pipeline and CKKS parameters of the served version of `model`."""
        return self._request_json(Offer, "GET", build_path("encrypted", model))

    def open(self, model: str) -> EncryptedModel:
        """Generate keys for the served version of `model`, and upload the public ones.

        Args:
            model: The model name.

        Returns:
            A handle for scoring. Reuse it, because generating and uploading keys is expensive.
        """
        return EncryptedModel(self._http, self.offer(model))


class EncryptedModel:
    """A handle for encrypted scoring with one served version.

    The secret key exists only in this process's memory.

    Attributes:
        offer: The version and its CKKS parameters.
        pipeline: The version's feature pipeline, which runs in this process.
    """

    def __init__(self, http: HttpClient, offer: Offer) -> None:
        from fedledger_node.features.pipeline import Pipeline
        from fedledger_node.serving.encrypted.client import CkksClient

        self.offer = offer
        self.pipeline = Pipeline.from_manifest(offer.pipeline)
        self._http = http
        self._ckks_client = CkksClient(offer.scheme)
        self._keys = self._upload_public_keys()

    def scores(self, table: pl.DataFrame, history: pl.DataFrame | None = None) -> Doubles:
        """Compute the rows' features locally, and have the node score them encrypted.

        Args:
            table: Raw transactions.
            history: Earlier transactions, which history features use in addition to `table`.

        Returns:
            Each row's probability of fraud.

        Raises:
            NotFoundError: The node now serves another version. Open the model again.
        """
        from fedledger.missing_history import warn_if_history_is_missing
        from fedledger_node.features.prepare import prepare
        from fedledger_node.learning.predictors import sigmoid

        warn_if_history_is_missing(self.pipeline.task, history)
        feature_matrix = self.pipeline.transform(prepare(self.pipeline.task, table, history))
        return sigmoid(
            self._ckks_client.compute_log_odds(feature_matrix, self._request_scores_with_retry)
        )

    def _upload_public_keys(self) -> str:
        response = self._post(
            "keys", self._ckks_client.generate_public_keys(), digest=self.offer.digest
        )
        return KeysInfo.model_validate_json(response).keys

    def _request_scores_with_retry(self, layout: Layout, ciphertexts: bytes) -> bytes:
        failure_counter = count(1)
        return retry_call(
            lambda: self._request_scores(layout, ciphertexts),
            retry_on=RateLimitError,
            backoff=_THROTTLED_BACKOFF,
            should_retry=lambda _: next(failure_counter) <= _MAX_THROTTLED_RETRIES,
        )

    def _request_scores(self, layout: Layout, ciphertexts: bytes) -> bytes:
        try:
            return self._post("scores", ciphertexts, keys=self._keys, layout=layout)
        except NotFoundError:  # The node has restarted, or has evicted this key set.
            self._keys = self._upload_public_keys()
            return self._post("scores", ciphertexts, keys=self._keys, layout=layout)

    def _post(self, subresource: str, body: bytes, **query: str) -> bytes:
        return self._http.request(
            "POST",
            build_path("encrypted", self.offer.model, subresource),
            body,
            content_type=BINARY_CONTENT_TYPE,
            query=query,
            timeout=LONG_TIMEOUT_SECONDS,
            max_response_bytes=self._ckks_client.context.result_bytes,
        )
