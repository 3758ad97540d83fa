"""Client for training rounds."""

from collections.abc import Callable

from fedledger.client.base import Resource, build_path
from fedledger_node.schemas.rounds import RoundInfo, RoundRequest
from fedledger_registry.errors import ConflictError, InvalidInputError


class RoundsResource(Resource):
    """`Client.rounds`: training rounds under an agreement."""

    def propose(self, request: RoundRequest) -> RoundInfo:
        """Propose the round that `request` describes, and return it without waiting for its end."""
        return self._request_json(RoundInfo, "POST", build_path("rounds"), request)

    def newest(self, limit: int = 100, before: int | None = None) -> list[RoundInfo]:
        """Return rounds, newest first.

        Args:
            limit: The maximum number of rounds.
            before: If set, only rounds with a lower id are returned.
        """
        query = {"limit": limit, "before": before}
        return self._request_json(list[RoundInfo], "GET", build_path("rounds"), query=query)

    def get(self, round_: int, wait: float = 0) -> RoundInfo:
        """Return the state of a round.

        Args:
            round_: The round's id.
            wait: The seconds, at most 30, that the node waits for the round to end before it
                responds.
        """
        return self._request_json(
            RoundInfo, "GET", build_path("rounds", round_), query={"wait": wait}
        )

    def follow(self, round_: int, watch: Callable[[RoundInfo], None] | None = None) -> RoundInfo:
        """Wait until a round is published.

        Args:
            round_: The round's id.
            watch: A progress callback, called with the round's state about four times a second.

        Returns:
            The published round.

        Raises:
            ConflictError: The round aborted. The message gives the reason.
        """
        while True:
            round_info = self.get(round_, wait=0.25 if watch else 30)
            if watch:
                watch(round_info)
            if round_info.status == "published":
                return round_info
            if round_info.status == "aborted":
                raise ConflictError(
                    f"Round {round_} aborted. {round_info.cause}", round_info.error or ""
                )

    def series(
        self, request: RoundRequest, versions: int, watch: Callable[[RoundInfo], None] | None = None
    ) -> list[RoundInfo]:
        """Run rounds in sequence, each continuing from the version that the previous published.

        Args:
            request: The first round.
            versions: The number of rounds.
            watch: A progress callback, as in `follow`.

        Returns:
            The published rounds, in order.

        Raises:
            InvalidInputError: `versions` is above 1 and `request.mode` is not `averaged`.
            ConflictError: A round aborted.
        """
        if versions > 1 and request.mode != "averaged":
            raise InvalidInputError(
                "Only averaged mode can continue training from a version.",
                'Set mode="averaged", or run a single round.',
            )
        rounds = []
        for _ in range(versions):
            rounds.append(self.follow(self.propose(request).id, watch))
            request = request.model_copy(update={"start": rounds[-1].version})
        return rounds
