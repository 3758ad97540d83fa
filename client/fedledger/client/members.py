"""Client for the node's status, the members and the votes on membership."""

from fedledger.client.base import Resource, build_path
from fedledger_node.schemas.members import (
    ApplicationInfo,
    MemberInfo,
    MotionInfo,
    MotionRequest,
    NameRequest,
    NodeInfo,
    RotationRequest,
)


class MembersResource(Resource):
    """`Client.members`: the consortium's membership."""

    def me(self) -> NodeInfo:
        """Return this node's identity, membership and ledger status."""
        return self._request_json(NodeInfo, "GET", build_path("node"))

    def all(self) -> list[MemberInfo]:
        """Return all current and former members."""
        return self._request_json(list[MemberInfo], "GET", build_path("members"))

    def apply(self, name: str) -> ApplicationInfo:
        """Apply for membership as `name` with this node's keys, and return the application."""
        return self._request_json(
            ApplicationInfo, "POST", build_path("applications"), NameRequest(name=name)
        )

    def applications(self) -> list[ApplicationInfo]:
        """Return the open applications for membership."""
        return self._request_json(list[ApplicationInfo], "GET", build_path("applications"))

    def vote(self, motion: MotionRequest) -> MotionInfo:
        """Vote for the membership change `motion`, and return the state of the vote."""
        return self._request_json(MotionInfo, "POST", build_path("motions"), motion)

    def motions(self) -> list[MotionInfo]:
        """Return the membership votes that have not reached their quorum."""
        return self._request_json(list[MotionInfo], "GET", build_path("motions"))

    def leave(self, name: str) -> NodeInfo:
        """Leave the consortium permanently.

        Args:
            name: This bank's member name, as confirmation.

        Returns:
            The node's status after leaving.
        """
        return self._request_json(
            NodeInfo, "POST", build_path("node", "departure"), NameRequest(name=name)
        )

    def rotate_keys(self, address: str | None = None) -> NodeInfo:
        """Replace this bank's keys. Back up the keystore afterwards.

        Args:
            address: The new signing key's address in the external signer. By default, the node
                generates a key.

        Returns:
            The node's status with the new keys.
        """
        request = RotationRequest(address=address)
        return self._request_json(NodeInfo, "POST", build_path("node", "rotation"), request)
