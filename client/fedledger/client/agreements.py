"""Client for agreements."""

from fedledger.client.base import LONG_TIMEOUT_SECONDS, Resource, build_path
from fedledger_node.schemas.agreements import (
    AgreementInfo,
    AgreementRequest,
    DraftInfo,
    SignatureRequest,
)


class AgreementsResource(Resource):
    """`Client.agreements`: the terms under which members train together."""

    def draft(self, request: AgreementRequest) -> DraftInfo:
        """Validate `request` without proposing it, and return its text and digest."""
        return self._request_json(DraftInfo, "POST", build_path("agreements", "drafts"), request)

    def propose(self, request: AgreementRequest) -> AgreementInfo:
        """Propose the agreement or amendment in `request` to its participants, and return it."""
        return self._request_json(AgreementInfo, "POST", build_path("agreements"), request)

    def all(self) -> list[AgreementInfo]:
        """Return all agreements."""
        return self._request_json(list[AgreementInfo], "GET", build_path("agreements"))

    def get(self, agreement: int) -> AgreementInfo:
        """Return the agreement with the id `agreement`."""
        return self._request_json(AgreementInfo, "GET", build_path("agreements", agreement))

    def task(self, agreement: int) -> str:
        """Return the text of the task file of the agreement with the id `agreement`."""
        return self._http.request("GET", build_path("agreements", agreement, "task")).decode()

    def text(self, agreement: int) -> str:
        """Return the terms of the agreement with the id `agreement` as prose, with its task."""
        return self._http.request("GET", build_path("agreements", agreement, "text")).decode()

    def difference(self, agreement: int, against: int | None = None) -> str:
        """Return a text diff between two agreements.

        Args:
            agreement: The id of the agreement to describe.
            against: The id of the agreement to compare with. Defaults to the one that it amends.
        """
        request_path = build_path("agreements", agreement, "difference")
        return self._http.request("GET", request_path, query={"against": against}).decode()

    def sign(
        self,
        agreement: int,
        dataset: str,
        digest: str | None = None,
        *,
        hold_back: float | None = None,
        test_dataset: str | None = None,
    ) -> AgreementInfo:
        """Sign an agreement, and select the data that this bank uses under it.

        Args:
            agreement: The agreement's id.
            dataset: The name of the data set to train on.
            digest: The policy digest that the approver reviewed. If set, no other policy is signed.
            hold_back: The fraction of `dataset`, latest by time, to hold out for testing.
            test_dataset: The name of a separate data set to test on, instead of `hold_back`.

        Returns:
            The agreement, including this bank's signature.
        """
        request_path = build_path("agreements", agreement, "signature")
        request = SignatureRequest(
            dataset=dataset, digest=digest, hold_back=hold_back, test_dataset=test_dataset
        )
        return self._request_json(
            AgreementInfo, "PUT", request_path, request, timeout=LONG_TIMEOUT_SECONDS
        )

    def withdraw(self, agreement: int) -> AgreementInfo:
        """End an agreement or decline a proposed one, giving up the vote on its model.

        Args:
            agreement: The agreement's id.

        Returns:
            The agreement after the withdrawal.
        """
        return self._request_json(
            AgreementInfo, "POST", build_path("agreements", agreement, "withdrawal")
        )
