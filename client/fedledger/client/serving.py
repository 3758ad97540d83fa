"""Client for the bank's own selection of the version to serve."""

from fedledger.client.base import Resource, build_path
from fedledger_node.schemas.models import VoteAction, VoteRequest
from fedledger_node.schemas.serving import PinRequest, ServingChange, ServingInfo


class ServingResource(Resource):
    """`Client.serving`. Changes affect this bank only, and return the new serving state.

    Every change is safe to repeat. With `dry_run`, it returns that state and changes nothing. With
    `expect`, it raises `ConflictError` unless that version, or none for 0, will be served.
    """

    def all(self) -> list[ServingInfo]:
        """Return the serving state of every model."""
        return self._request_json(list[ServingInfo], "GET", build_path("serving"))

    def get(self, model: str) -> ServingInfo:
        """Return the serving state of `model`."""
        return self._request_json(ServingInfo, "GET", build_path("serving", model))

    def history(self, model: str, limit: int = 100) -> list[ServingChange]:
        """Return at most `limit` changes of the served version of `model`, newest first."""
        request_path = build_path("serving", model, "history")
        return self._request_json(list[ServingChange], "GET", request_path, query={"limit": limit})

    def pin(
        self,
        model: str,
        number: int,
        *,
        threshold: float | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> ServingInfo:
        """Serve version `number` of `model` regardless of the champion.

        Args:
            model: The model's name.
            number: The version's number.
            threshold: Its alert threshold. The default is the equivalent of the current one.
            force: Whether to serve it even if it would refuse payments that are answered now.
            dry_run: Whether to only return the result.
        """
        request = PinRequest(version=number, threshold=threshold, force=force)
        return self._send_change("PUT", (model, "pin"), request, dry_run=dry_run)

    def accept(
        self,
        model: str,
        number: int,
        *,
        threshold: float | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> ServingInfo:
        """Let the waiting version `number` of `model` take over. The arguments are `pin`'s."""
        request = PinRequest(version=number, threshold=threshold, force=force)
        return self._send_change("POST", (model, "accept"), request, dry_run=dry_run)

    def unpin(
        self,
        model: str,
        number: int | None = None,
        *,
        dry_run: bool = False,
        expect: int | None = None,
    ) -> ServingInfo:
        """Remove the stop of `model` or its pin, which must be on version `number` if given."""
        return self._send_change(
            "DELETE", (model, "pin"), version=number, dry_run=dry_run, expect=expect
        )

    def refuse(
        self, model: str, number: int, *, dry_run: bool = False, expect: int | None = None
    ) -> ServingInfo:
        """Never serve version `number` of `model`, even if it is the champion."""
        return self._send_change("PUT", (model, "refusals", number), dry_run=dry_run, expect=expect)

    def allow(
        self, model: str, number: int, *, dry_run: bool = False, expect: int | None = None
    ) -> ServingInfo:
        """Undo `refuse` for version `number` of `model`."""
        segments = (model, "refusals", number)
        return self._send_change("DELETE", segments, dry_run=dry_run, expect=expect)

    def roll_back(
        self,
        model: str,
        number: int | None = None,
        *,
        dry_run: bool = False,
        expect: int | None = None,
    ) -> ServingInfo:
        """Refuse the served version `number` of `model`, and serve the one before it.

        Without `number`, a repeated call raises `ConflictError` instead of succeeding.
        """
        return self._send_change(
            "POST", (model, "rollback"), version=number, dry_run=dry_run, expect=expect
        )

    def stop(self, model: str, number: int, *, dry_run: bool = False) -> ServingInfo:
        """Stop the served version `number`. Payments to `model` fail until `pin` or `unpin`."""
        return self._send_change("POST", (model, "stop"), version=number, dry_run=dry_run)

    def set_default(
        self, model: str, *, dry_run: bool = False, expect: int | None = None
    ) -> ServingInfo:
        """Score the requests that name no model with `model`."""
        return self._send_change("PUT", (model, "default"), dry_run=dry_run, expect=expect)

    def preview_vote(self, model: str, action: VoteAction, number: int) -> ServingInfo:
        """Return the serving state of `model` if a vote for `action` on `number` carried."""
        request = VoteRequest(action=action, version=number)
        return self._send_change("POST", (model, "vote-preview"), request)

    def _send_change(
        self,
        method: str,
        segments: tuple[object, ...],
        request: PinRequest | VoteRequest | None = None,
        **query: int | None,
    ) -> ServingInfo:
        request_path = build_path("serving", *segments)
        return self._request_json(ServingInfo, method, request_path, request, query=query)
