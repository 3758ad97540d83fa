"""Starting a hub from its configuration files."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fedledger_registry.artifacts.store import DEFAULT_QUOTA_BYTES, ArtifactStore
from fedledger_registry.errors import UnavailableError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.server import serve
from fedledger_registry.http.settings import ClientConfig, ServerConfig
from fedledger_registry.hub.app import SERVER_OPTIONS, create_hub_app
from fedledger_registry.hub.service import HubService
from fedledger_registry.ldap.settings import LdapSettings
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.storage.aggregate_log import AggregateLogDirectory
from fedledger_registry.storage.hub import HubPaths

_log = logging.getLogger(__name__)


def run_hub(
    consortium_file: Path,
    data_directory: Path | None,
    server_config: ServerConfig,
    client_config: ClientConfig | None = None,
    *,
    quota_bytes: int = DEFAULT_QUOTA_BYTES,
    s3_file: Path | None = None,
    ldap_file: Path | None = None,
    upstream: str | None = None,
    parent: int | None = None,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """Run a hub until it is stopped. It only reads the ledger, and needs no key.

    Args:
        consortium_file: The file that `fedledger deploy` wrote.
        data_directory: The directory for artifacts and totals, or None for a regional hub.
        server_config: The address and TLS files to serve with.
        client_config: The TLS and proxy settings for the chain and the upstream hub.
        quota_bytes: The limit on each member's stored artifacts.
        s3_file: TOML settings of a bucket for the artifacts. `data_directory` keeps their index.
        ldap_file: TOML settings of an LDAP directory that must list each member's key.
        upstream: For a regional hub, the URL of the hub to which it forwards partial sums.
        parent: The id of the parent process. The hub stops when that process ends.
        on_ready: Called with the hub's URL once it accepts requests.
    """
    upstream_http = HttpClient(upstream, client_config, name="upstream hub") if upstream else None
    if upstream_http:
        upstream_http.require_secure_transport()
    ldap = None
    if ldap_file:
        from fedledger_registry.ldap.client import LdapClient

        ldap = LdapClient(LdapSettings.load(ldap_file))
    blob_store = None
    if s3_file:
        from fedledger_registry.artifacts.s3 import S3BlobStore, S3Settings

        blob_store = S3BlobStore(S3Settings.load(s3_file))
    paths = HubPaths(data_directory) if data_directory else None
    with ExitStack() as stack:
        checkpoint = paths.ledger_checkpoint if paths else None
        ledger = Ledger(Consortium.load(consortium_file), client_config, checkpoint=checkpoint)
        stack.enter_context(ledger)
        try:
            ledger.sync()
        except UnavailableError as error:  # Each request reads the ledger again.
            _log.warning("The hub starts without the ledger. %s", error)
        store = aggregate_logs = None
        if paths:
            store = ArtifactStore(paths.artifact_index, quota_bytes, blob_store)
            stack.callback(store.close)
            aggregate_logs = AggregateLogDirectory(paths.aggregate_logs)
        app = create_hub_app(HubService(ledger, store, ldap, upstream_http, aggregate_logs))
        serve(app, server_config, "hub", parent=parent, on_ready=on_ready, **SERVER_OPTIONS)
