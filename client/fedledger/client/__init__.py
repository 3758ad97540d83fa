"""The Python client of a node's REST API."""

import os
from pathlib import Path
from typing import Self

from fedledger.client.access import AccessResource
from fedledger.client.agreements import AgreementsResource
from fedledger.client.datasets import DatasetsResource
from fedledger.client.encrypted import EncryptedResource
from fedledger.client.evaluations import EvaluationsResource
from fedledger.client.local import LocalResource
from fedledger.client.members import MembersResource
from fedledger.client.models import ModelsResource
from fedledger.client.monitoring import MonitoringResource, SchedulesResource
from fedledger.client.rounds import RoundsResource
from fedledger.client.scoring import ScoringResource
from fedledger.client.serving import ServingResource
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.settings import ClientConfig


class Client:
    """A client of one node, with one attribute for each resource of the REST API.

    Every method raises a `FedledgerError` if the node rejects the request or cannot be reached. Use
    the client as a context manager, or call `close`.

    Args:
        url: The node's base URL.
        token: A bearer token, the `Path` of a file that holds one, or `None` to call
            `access.sign_in` later.
        dial: TLS and proxy settings. By default they are read, as the commands read them, from
            `FEDLEDGER_CA`, `FEDLEDGER_CLIENT_CERTIFICATE`, `FEDLEDGER_CLIENT_KEY` and
            `FEDLEDGER_PROXY`.
    """

    def __init__(
        self, url: str, token: str | Path | None, dial: ClientConfig | None = None
    ) -> None:
        if isinstance(token, Path):
            token = token.read_text(errors="replace").strip()
        client_config = dial or _load_config_from_environment()
        self._http = http = HttpClient(url, client_config, name="node", token=token)
        self.members = MembersResource(http)
        self.datasets = DatasetsResource(http)
        self.agreements = AgreementsResource(http)
        self.rounds = RoundsResource(http)
        self.models = ModelsResource(http)
        self.local = LocalResource(http)
        self.serving = ServingResource(http)
        self.scoring = ScoringResource(http)
        self.evaluations = EvaluationsResource(http)
        self.monitoring = MonitoringResource(http)
        self.schedules = SchedulesResource(http)
        self.encrypted = EncryptedResource(http)
        self.access = AccessResource(http)

    def close(self) -> None:
        """Close the connections to the node."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _load_config_from_environment() -> ClientConfig:
    ca, certificate, key = (
        Path(value) if (value := os.environ.get(f"FEDLEDGER_{name}")) else None
        for name in ("CA", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    )
    return ClientConfig(ca, certificate, key, os.environ.get("FEDLEDGER_PROXY") or None)
