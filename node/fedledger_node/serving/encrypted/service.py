"""Encrypted scoring at a node: its rate limits, and the evaluation keys that clients have sent."""

import secrets
import threading
from collections import OrderedDict
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from fedledger_node.features.pipeline import Pipeline
from fedledger_node.model.file import Model
from fedledger_node.schemas.access import Principal, Role
from fedledger_node.schemas.encrypted import KeysInfo, Layout, Offer
from fedledger_node.serving.selection import VersionSelector
from fedledger_registry.errors import ForbiddenError, NotFoundError, UnavailableError
from fedledger_registry.http.rate_limiter import RateLimiter

if TYPE_CHECKING:
    from fedledger_node.serving.encrypted.context import CkksPublicKeys
    from fedledger_node.serving.encrypted.scorer import CkksScorer

MAX_KEY_SETS = 8
MAX_KEY_SETS_PER_PERSON = 2
MAX_REQUESTS_PER_MINUTE = {"keys": 10, Layout.ROWS: 300, Layout.COLUMNS: 30}
"""The limit for one person, by the kind of request."""

_SCORER_CACHE_SIZE = 2
_MAX_QUEUED_REQUESTS = 8


class _KeySet(NamedTuple):
    person: str
    model_digest: str
    keys: CkksPublicKeys


class EncryptedScoringService:
    """Scores CKKS ciphertexts. It stores nothing on disk, and imports TenSEAL on first use."""

    def __init__(self, selector: VersionSelector) -> None:
        self._selector = selector
        self._get_scorer = lru_cache(_SCORER_CACHE_SIZE)(_build_scorer)
        self._key_sets: OrderedDict[str, _KeySet] = OrderedDict()
        """The key sets by id, with the most recently used last."""
        self._key_sets_lock = threading.Lock()
        self._limiters = {
            kind: RateLimiter(
                limit, 60, f"The limit is {limit} requests a minute with encrypted {kind}."
            )
            for kind, limit in MAX_REQUESTS_PER_MINUTE.items()
        }
        self._compute_lock = threading.Lock()
        self._queue_slots = threading.Semaphore(_MAX_QUEUED_REQUESTS)

    def consume_rate_limit(self, principal: Principal, kind: str) -> None:
        """Count a request of `kind` before its body is read, or raise `RateLimitError`."""
        self._limiters[kind].consume(principal.person)

    def describe_model(self, principal: Principal, model: str) -> Offer:
        """Return the served version's feature pipeline and CKKS parameters, without its weights.

        Raises:
            ForbiddenError: The pipeline has the category key, and `principal` is not a trainer.
        """
        served = self._selector.get_served(model)
        scheme = self._get_scorer(served.model).context.scheme
        pipeline = served.model.pipeline
        assert isinstance(pipeline, Pipeline)  # Building the scorer rejects an ensemble.
        if pipeline.task.category_key and not principal.has_role(Role.TRAINER):
            raise ForbiddenError(
                "This model's features need the members' category key, so a caller needs the role "
                "trainer too.",
                "For outside callers, declare the task's categories and use no keyed step.",
            )
        return Offer(
            model=model,
            version=served.version.number,
            digest=served.version.digest,
            pipeline=pipeline.to_manifest(),
            scheme=scheme,
        )

    def add_keys(self, principal: Principal, model: str, digest: str, content: bytes) -> KeysInfo:
        """Store the serialized evaluation keys `content`, and evict the least recently used ones.

        Args:
            principal: The caller, who owns the keys.
            model: The model's name.
            digest: The digest of the version that the keys were generated for.
            content: The serialized keys.

        Raises:
            NotFoundError: The served version of `model` does not have `digest`.
            InvalidInputError: `content` does not hold keys for the version's parameters.
        """
        served = self._selector.get_served(model)
        if served.version.digest != digest:
            raise NotFoundError(
                f"This node serves another version of {model!r} now.",
                "Fetch the model's parameters again.",
            )
        keys = self._get_scorer(served.model).context.parse_keys(content)
        keys_id = secrets.token_hex(16)
        with self._key_sets_lock:
            self._key_sets[keys_id] = _KeySet(principal.person, digest, keys)
            own_ids = [
                other_id
                for other_id, key_set in self._key_sets.items()
                if key_set.person == principal.person
            ]
            for evicted_id in own_ids[:-MAX_KEY_SETS_PER_PERSON]:
                del self._key_sets[evicted_id]
            if len(self._key_sets) > MAX_KEY_SETS:
                self._key_sets.popitem(last=False)
        return KeysInfo(keys=keys_id)

    def score(
        self, principal: Principal, model: str, keys_id: str, layout: Layout, content: bytes
    ) -> bytes:
        """Return the encrypted log-odds of the encrypted features `content`.

        Args:
            principal: The caller.
            model: The model's name.
            keys_id: The id that `add_keys` returned.
            layout: The layout of the rows in the ciphertexts.
            content: The serialized ciphertexts.

        Raises:
            NotFoundError: `keys_id` is not a key set of `principal` for the served version.
            UnavailableError: Too many requests are waiting.
        """
        served = self._selector.get_served(model)
        with self._key_sets_lock:
            key_set = self._key_sets.get(keys_id)
            if key_set is None or key_set[:2] != (principal.person, served.version.digest):
                raise NotFoundError(
                    "This node holds no such keys of yours for the version that it serves.",
                    "Send keys again.",
                )
            self._key_sets.move_to_end(keys_id)
        if not self._queue_slots.acquire(blocking=False):
            raise UnavailableError("Too many encrypted requests are waiting.", "Try again later.")
        try:
            # One request runs at a time, since the column layout takes hundreds of megabytes.
            with self._compute_lock:
                return self._get_scorer(served.model).score(key_set.keys, layout, content)
        finally:
            self._queue_slots.release()


def _build_scorer(model: Model) -> CkksScorer:
    from fedledger_node.serving.encrypted.scorer import CkksScorer

    return CkksScorer(model.predictor)
