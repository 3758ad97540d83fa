"""A real hub on loopback, in a thread of this process, for a consortium from `support.chain`.

with run_test_hub(banks, tmp_path / "hub") as hub:
    hub.create_client(1).push(b"model", [2, 3])
"""

from contextlib import closing, contextmanager
from dataclasses import dataclass

from fedledger_registry.artifacts.store import ArtifactStore
from fedledger_registry.http.client import HttpClient
from fedledger_registry.hub.app import SERVER_OPTIONS, create_hub_app
from fedledger_registry.hub.client import HubClient
from fedledger_registry.hub.service import HubService
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.storage.aggregate_log import AggregateLogDirectory
from fedledger_registry.storage.hub import HubPaths
from tests.support.chain import DeployedConsortium
from tests.support.serving import serve_in_thread


@dataclass
class RunningHub:
    url: str
    service: HubService
    banks: DeployedConsortium

    def create_client(self, member_id, client_config=None, regional_url=None):
        """Return a new client for the member `member_id`."""
        identity = self.banks.members[member_id - 1]
        return HubClient(self.url, self.banks.ledger, identity, client_config, regional_url)


@contextmanager
def run_test_hub(banks, directory, server_config=None, ldap=None):
    """Yield a `RunningHub` that stores its data in `directory`."""
    paths = HubPaths(directory)
    with Ledger(banks.consortium) as ledger, closing(ArtifactStore(paths.artifact_index)) as store:
        logs = AggregateLogDirectory(paths.aggregate_logs)
        service = HubService(ledger, store, ldap, aggregate_logs=logs)
        with serve_in_thread(create_hub_app(service), server_config, **SERVER_OPTIONS) as url:
            yield RunningHub(url, service, banks)


@contextmanager
def run_regional_hub(banks, upstream_url, server_config=None):
    """Yield the URL of a regional hub that forwards to `upstream_url`."""
    with Ledger(banks.consortium) as ledger:
        service = HubService(ledger, None, upstream=HttpClient(upstream_url))
        with serve_in_thread(create_hub_app(service), server_config, **SERVER_OPTIONS) as url:
            yield url
