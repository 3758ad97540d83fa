"""Client for tokens, sign-in and the audit log."""

from collections.abc import Iterable

from fedledger.client.base import Resource, build_path
from fedledger_node.schemas.access import AuditEntry, IssuedToken, TokenInfo, TokenRequest


class AccessResource(Resource):
    """`Client.access`: tokens, sign-in and the audit log."""

    def issue(self, person: str, roles: Iterable[str], seconds: int | None = None) -> IssuedToken:
        """Issue a token.

        Args:
            person: The person or system responsible for the token.
            roles: Any of `viewer`, `scorer`, `trainer`, `approver` and `admin`.
            seconds: The token's lifetime. By default it is valid until revoked.

        Returns:
            The token with its secret, which the node never returns again.
        """
        request = TokenRequest(person=person, roles=list(roles), lifetime_seconds=seconds)
        return self._request_json(IssuedToken, "POST", build_path("tokens"), request)

    def tokens(self) -> list[TokenInfo]:
        """Return the metadata of all tokens, without their secrets."""
        return self._request_json(list[TokenInfo], "GET", build_path("tokens"))

    def revoke(self, token_id: str) -> TokenInfo:
        """Revoke the token with the id `token_id`, and return its metadata."""
        return self._request_json(TokenInfo, "DELETE", build_path("tokens", token_id))

    def sign_in(self, name: str, password: str) -> IssuedToken:
        """Obtain a token with LDAP credentials, and use it for this client's later requests.

        Args:
            name: The user name in the node's LDAP directory.
            password: The user's password.

        Returns:
            The issued token.

        Raises:
            FedledgerError: The credentials are wrong, or the connection would not protect them.
        """
        self._http.require_secure_transport()
        response = self._http.request_json(
            "POST", build_path("sign-in"), {"name": name, "password": password}
        )
        issued = IssuedToken.model_validate(response)
        self._http.set_token(issued.token)
        return issued

    def sign_out(self) -> TokenInfo:
        """Revoke this client's token, and return its metadata."""
        return self._request_json(TokenInfo, "DELETE", build_path("sign-in"))

    def audit(
        self, limit: int = 100, before: int | None = None, person: str | None = None
    ) -> list[AuditEntry]:
        """Return entries of the node's audit log, newest first.

        Args:
            limit: The maximum number of entries.
            before: If set, only entries with a lower number are returned.
            person: If set, only this person's entries are returned.
        """
        query = {"limit": limit, "before": before, "person": person}
        return self._request_json(list[AuditEntry], "GET", build_path("audit"), query=query)
