"""The demo's web pages: a static report, and a sign-in link to a running node."""

from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedledger.client import Client
from fedledger.client.base import build_path
from fedledger_deploy.local.consortium import LocalNode
from fedledger_node.web.document import render_report
from fedledger_registry.errors import FedledgerError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.storage.files import write_atomically

_LINK_LIFETIME_SECONDS = 3600


def write_report(
    report_file: Path, nodes: Sequence[LocalNode], model: str, *, simulated: bool
) -> None:
    """Write the web pages, as the first node shows them, to one read-only HTML file.

    Args:
        report_file: The file to write.
        nodes: The running nodes.
        model: The model whose newest evaluation at each bank is included.
        simulated: Whether the report states that the data is simulated.
    """
    evaluations = {}
    for node in nodes:
        with closing(_connect(node)) as http:
            for newest in http.request_json("GET", build_path("models", model, "evaluations"))[:1]:
                evaluations[node.name] = newest
    with closing(_connect(nodes[0])) as http:
        responses = _record_responses(http)
    content = {"responses": responses, "evaluations": evaluations, "simulated": simulated}
    html = render_report(content | {"time": datetime.now(UTC).isoformat()}).html
    write_atomically(report_file, html.encode())


def create_sign_in_link(node: LocalNode) -> str:
    """Issue a temporary token at `node`, and return a link that opens its pages with it.

    The token is in the URL fragment, which browsers do not send to servers. It lacks the admin
    role, so it cannot issue other tokens.
    """
    with Client(node.url, Path(node.token_file)) as admin:
        issued = admin.access.issue(
            "demo visitor", ["trainer", "approver"], seconds=_LINK_LIFETIME_SECONDS
        )
    return f"{node.url}/#token={issued.token}"


def _connect(node: LocalNode) -> HttpClient:
    return HttpClient(node.url, name="node", token=Path(node.token_file).read_text().strip())


def _record_responses(http: HttpClient) -> dict[str, Any]:
    """Fetch the responses that the pages need, by path. None holds a token or a category key."""
    responses: dict[str, Any] = {}

    def store_response(response: Any, *segments: object) -> Any:
        return responses.setdefault(build_path(*segments).removeprefix("/"), response)

    def fetch_and_store(*segments: object) -> Any:
        return store_response(http.request_json("GET", build_path(*segments)), *segments)

    for name in ("node", "members", "motions", "applications", "statements", "audit"):
        fetch_and_store(name)
    for agreement in fetch_and_store("agreements"):
        agreement_segments = ("agreements", agreement["id"])
        store_response(agreement, *agreement_segments)
        for subresource in ("text", "difference") if agreement["amends"] else ("text",):
            store_response(
                http.request("GET", build_path(*agreement_segments, subresource)).decode(),
                *agreement_segments,
                subresource,
            )
    for round_info in fetch_and_store("rounds"):
        store_response(round_info, "rounds", round_info["id"])
    for model in (model_info["name"] for model_info in fetch_and_store("models")):
        for subresource in ("decisions", "evaluations", "verdicts"):
            fetch_and_store("models", model, subresource)
        fetch_and_store("serving", model, "history")
        for version in fetch_and_store("models", model, "versions"):
            store_response(version, "models", model, "versions", version["number"])
    for serving_info in fetch_and_store("serving"):
        # Drift is unavailable without a served version and reference rows.
        with suppress(FedledgerError):
            for subresource in ("drift", "days"):
                fetch_and_store("monitoring", serving_info["model"], subresource)
    return responses
