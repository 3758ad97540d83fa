"""Client for scoring, its settings, the decision log and late labels."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedledger.client.base import LONG_TIMEOUT_SECONDS, Resource, build_path
from fedledger.client.serialization import convert_record
from fedledger_node.schemas.scoring import (
    Decision,
    Outcome,
    OutcomesInfo,
    OutcomesRequest,
    ScoreRequest,
    Scores,
    ScoringSettings,
)
from fedledger_registry.errors import InvalidArgumentError

_PAGE_SIZE = 1_000


class ScoringResource(Resource):
    """`Client.scoring`: online scoring with the served version."""

    def score(
        self,
        transactions: Sequence[Mapping[str, Any]],
        model: str | None = None,
        reasons: int = 0,
        *,
        idempotency_key: str | None = None,
    ) -> Scores:
        """Score transactions, and record the decisions in the log.

        The first call for a model blocks until the node has loaded its transaction history.

        Args:
            transactions: One mapping of raw column values for each transaction.
            model: The model name. Required only if the node serves several models.
            reasons: The number of feature attributions to return for each transaction.
            idempotency_key: ASCII text that is unique to this call and its retries. Without it, a
                transaction that has no id counts again in the history each time that it is sent.

        Returns:
            One result for each transaction, in the same order.
        """
        records = list(map(convert_record, transactions))
        request = ScoreRequest(transactions=records, model=model, reasons=reasons)
        if idempotency_key and not (idempotency_key.isascii() and idempotency_key.isprintable()):
            raise InvalidArgumentError(
                "idempotency_key must consist of printable ASCII characters."
            )
        headers = {"idempotency-key": idempotency_key} if idempotency_key else None
        return self._request_json(
            Scores,
            "POST",
            build_path("score"),
            request,
            headers=headers,
            timeout=LONG_TIMEOUT_SECONDS,
        )

    def settings(self, model: str) -> ScoringSettings:
        """Return the scoring settings of `model`."""
        return self._request_json(ScoringSettings, "GET", build_path("scoring", model))

    def configure(self, model: str, **changes: Any) -> ScoringSettings:
        """Update some of a model's scoring settings.

        Args:
            model: The model name.
            **changes: Fields of `ScoringSettings`. `None` clears a field.

        Returns:
            All settings after the update.
        """
        body = ScoringSettings(**changes).model_dump_json(exclude_unset=True).encode()
        content = self._http.request(
            "PATCH", build_path("scoring", model), body, timeout=LONG_TIMEOUT_SECONDS
        )
        return ScoringSettings.model_validate_json(content)

    def decisions(
        self,
        model: str | None = None,
        *,
        version: int | None = None,
        transaction: str | None = None,
        after: int = 0,
        limit: int = 100,
        newest: bool = False,
    ) -> list[Decision]:
        """Return one page of the decision log.

        Args:
            model: If set, only this model's decisions are returned.
            version: If set, only this version's decisions are returned.
            transaction: If set, only the decisions on the transaction with this value of the task's
                `id` column are returned.
            after: Only decisions with a higher id are returned.
            limit: The maximum number of decisions.
            newest: Whether to order them newest first instead of oldest first.
        """
        query = {"model": model, "version": version, "transaction": transaction}
        query |= {"after": after, "limit": limit, "newest": newest}
        return self._request_json(list[Decision], "GET", build_path("decisions"), query=query)

    def all_decisions(self, model: str | None = None, after: int = 0) -> Iterator[Decision]:
        """Yield each decision with an id above `after`, oldest first, optionally of one `model`."""
        while page := self.decisions(model, after=after, limit=_PAGE_SIZE):
            yield from page
            after = page[-1].id

    def explain(self, decision: int, reasons: int = 5) -> Decision:
        """Return the decision with the id `decision`, with its top `reasons` attributions."""
        return self._request_json(
            Decision, "GET", build_path("decisions", decision), query={"reasons": reasons}
        )

    def label(self, labels: Sequence[Outcome | Mapping[str, Any]]) -> OutcomesInfo:
        """Record the true labels of scored transactions.

        Args:
            labels: Each has the key `fraud`, and either `decision` or `transaction`.

        Returns:
            The number of labels that matched the log, and the indices of those that did not.
        """
        request = OutcomesRequest(labels=labels)
        return self._request_json(
            OutcomesInfo, "POST", build_path("labels"), request, timeout=LONG_TIMEOUT_SECONDS
        )
