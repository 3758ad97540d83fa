"""`fedledger doctor`: checks a node's or a hub's environment. It signs and changes nothing."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from fedledger_node.admin.machine_checks import Finding, check_clock, check_disk, check_permissions
from fedledger_node.admin.tls_checks import check_own_certificates, check_peer_certificate
from fedledger_node.consortium.keyring import KeystoreHeader
from fedledger_node.rounds.row_history import list_unrecorded_rounds
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.storage.scoring_store import load_scoring_key
from fedledger_node.storage.training_tables import read_recorded_round_ids
from fedledger_registry.errors import FedledgerError, NotFoundError
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.settings import ClientConfig, ServerConfig
from fedledger_registry.hub.messages import Challenge
from fedledger_registry.identity.keystore import AbsentSigner, load_identity
from fedledger_registry.ledger.client import Ledger
from fedledger_registry.ledger.consortium import Consortium
from fedledger_registry.ledger.rpc import RpcProvider
from fedledger_registry.replay.state import State

_TIMEOUT_SECONDS = 20.0


@dataclass
class Doctor:
    """The options of one run, and what its earlier checks have learned for the later ones."""

    directory: NodeDirectory
    hub_consortium_file: Path | None
    """The consortium file, if `directory` is a hub's."""
    password_file: Path | None
    server_config: ServerConfig
    client_config: ClientConfig
    host_names: Sequence[str]
    """The names by which clients reach this node or hub."""
    min_free_bytes: int
    _consortium: Consortium | None = field(default=None, init=False)
    _state: State | None = field(default=None, init=False)
    _block_time: int | None = field(default=None, init=False)

    def run_checks(self) -> list[Finding]:
        """Run every check, even after one has failed, and return all findings."""
        findings: list[Finding] = []
        with ExitStack() as resources:
            # The checks are generators, so each runs after the previous ones have finished.
            checks = {
                "chain": self._check_chain(resources),
                "hub": self._check_hub(),
                "keys": self._check_keys(),
                "rounds": self._check_rounds(),
                "clock": self._check_clock(),
                "tls": self._check_tls(),
                "disk": check_disk(self.directory.path, self.min_free_bytes),
                "permissions": check_permissions(self._iterate_secret_paths()),
            }
            for name, check in checks.items():
                try:
                    findings.extend(check)
                except FedledgerError as error:
                    findings.append(Finding(name, "failed", error.cause, error.remedy))
                except OSError as error:
                    findings.append(Finding(name, "failed", f"{error}.", "Check the file."))
        return findings

    @property
    def _consortium_file(self) -> Path:
        return self.hub_consortium_file or self.directory.consortium_file

    def _check_chain(self, resources: ExitStack) -> Iterator[Finding]:
        consortium = self._consortium = Consortium.load(self._consortium_file)
        rpc = RpcProvider(
            consortium.rpc_url,
            self.client_config,
            token=consortium.rpc_token,
            timeout=_TIMEOUT_SECONDS,
        )
        with closing(rpc):
            self._block_time = int(rpc("eth_getBlockByNumber", "latest", False)["timestamp"], 16)
        # The ledger client gets a copy of the last head, since the node may be running.
        scratch = NodeDirectory(Path(resources.enter_context(tempfile.TemporaryDirectory())))
        with suppress(FileNotFoundError):
            shutil.copy(self.directory.last_head_file, scratch.last_head_file)
        ledger = Ledger(consortium, self.client_config, witness=scratch.last_head_file)
        state = self._state = resources.enter_context(ledger).sync()
        yield Finding("chain", "ok", f"Statements verified: {len(state.records):,}.")

    def _check_hub(self) -> Iterator[Finding]:
        if not self._consortium:
            yield Finding("hub", "skipped", "The consortium file, which names it, was not read.")
            return
        _, hub = self._create_http_clients()
        with hub:
            hub.require_secure_transport()
            try:
                challenge = Challenge.model_validate(hub.request_json("POST", "/v1/challenges"))
            except NotFoundError, ValidationError:
                challenge = None
        if challenge and challenge.consortium == self._consortium.id:
            yield Finding("hub", "ok", f"{hub.url} serves this consortium.")
        else:
            detail = f"{hub.url} is not this consortium's hub."
            yield Finding("hub", "failed", detail, "Check its address, and its consortium file.")

    def _check_keys(self) -> Iterator[Finding]:
        if self.hub_consortium_file:
            yield Finding("keys", "skipped", "A hub has no keys.")
            return
        if self.directory.scoring.exists():
            load_scoring_key(self.directory)
        keystore = self._get_current_keystore()
        header = KeystoreHeader.load(keystore)
        exchange_key = None
        if self.password_file:
            signer = AbsentSigner(header.address) if header.external else None
            password = self.password_file.read_text().strip()
            exchange_key = load_identity(keystore, password, signer).exchange_key
            yield Finding("keys", "ok", f"{keystore} opens.")
        else:
            yield Finding("keys", "skipped", "Without --password-file, the keystore is not opened.")
        if self._state is None:
            yield Finding("keys", "skipped", "The ledger could not be read.")
        elif (member := self._state.find_member_by_address(header.address)) is None:
            remedy = "Apply, restore the newest keystore, or ask the members to replace the keys."
            yield Finding("keys", "failed", f"{header.address} is not a member's key.", remedy)
        elif exchange_key not in (None, member.exchange_key):
            detail = f"The ledger lists another encryption key for {member.name}."
            yield Finding("keys", "failed", detail, "Restore the newest keystore, or rotate keys.")
        elif not member.is_active:
            detail = f"The status of {member.name} is '{member.status}'."
            yield Finding("keys", "failed", detail, "Ask the other members.")
        else:
            yield Finding("keys", "ok", f"The keys belong to {member.name}, an active member.")

    def _get_current_keystore(self) -> Path:
        """Return the pending keystore if the ledger has a rotation that the node lacks."""
        pending = self.directory.pending_keystore
        state = self._state
        if (
            state
            and pending.exists()
            and state.find_member_by_address(KeystoreHeader.load(pending).address)
        ):
            return pending
        return self.directory.keystore

    def _check_rounds(self) -> Iterator[Finding]:
        """Warn if the directory lacks the rows of joined rounds, as after a restore."""
        directory = self.directory
        if not (self._state and directory.node_database.is_file() and directory.keystore.is_file()):
            return
        address = KeystoreHeader.load(self._get_current_keystore()).address
        if (member_id := self._state.member_ids_by_address.get(address)) is None:
            return
        recorded_ids = read_recorded_round_ids(directory)
        if rounds := list_unrecorded_rounds(directory, recorded_ids, self._state, member_id):
            yield Finding(
                "rounds",
                "warning",
                f"This directory has no record of rounds that the bank joined: {len(rounds)}, from "
                f"round {rounds[0].id} on. Unless it holds their data, the node declines new rows.",
                "Register the same files as then, or clearly newer ones.",
            )

    def _check_clock(self) -> Iterator[Finding]:
        yield from check_clock(self._create_http_clients(), self._block_time)

    def _check_tls(self) -> Iterator[Finding]:
        findings = [
            *check_own_certificates(self.server_config, self.client_config, self.host_names)
        ]
        for service in self._create_http_clients():
            findings += check_peer_certificate(service)
        yield from findings or [Finding("tls", "skipped", "No certificate was found to check.")]

    def _create_http_clients(self) -> list[HttpClient]:
        """Return clients for the chain and the hub, or none without a consortium file."""
        if not (consortium := self._consortium):
            return []
        hub_url = (self._state and self._state.hub.url) or consortium.hub_url
        return [
            HttpClient(url, self.client_config, name=name, timeout=_TIMEOUT_SECONDS)
            for name, url in (("chain", consortium.rpc_url), ("hub", hub_url))
        ]

    def _iterate_secret_paths(self) -> Iterator[Path]:
        directory = self.directory
        yield from (directory.path, directory.keystore)
        yield from (directory.admin_token_file, directory.scoring_key_file)
        if self._consortium and self._consortium.rpc_token:
            yield self._consortium_file
        yield from filter(
            None, (self.password_file, self.server_config.key, self.client_config.key)
        )
