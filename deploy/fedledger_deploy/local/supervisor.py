"""The parent process of a local consortium's chain, hub and nodes.

It loads the libraries and the compiled kernels once, and then forks each child, so five nodes start
almost as quickly as one. It must not run a Polars query, because a forked child would wait forever
for the worker threads that the query starts.
"""

import gc
import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from fedledger_deploy.chain.gateway import run_chain
from fedledger_deploy.contracts.deployment import deploy
from fedledger_deploy.local.consortium import LocalNode, RunningConsortium
from fedledger_deploy.storage.chain_directory import ChainDirectory
from fedledger_deploy.storage.local import LocalConsortiumDirectory
from fedledger_node.api.server import NodeSettings, run_node
from fedledger_node.storage.directory import NodeDirectory
from fedledger_node.training.warm_up import warm_up_kernels
from fedledger_registry.errors import FedledgerError
from fedledger_registry.gc_tuning import reduce_gc_frequency
from fedledger_registry.http.settings import ServerConfig
from fedledger_registry.hub.run import run_hub
from fedledger_registry.identity import Identity, RandomSecret, save_identity

_STOP_TIMEOUT_SECONDS = 5


class _ChildProcess:
    """A service in a forked process, whose output goes to `log_file`."""

    def __init__(self, run: Callable[..., None], log_file: Path) -> None:
        self._log_file = log_file
        self._receiver, sender = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(
            target=self._run_in_child, args=(run, sender, os.getpid())
        )
        self._process.start()
        self.pid = self._process.pid or 0
        sender.close()

    def wait_for_url(self) -> str:
        try:
            has_started, url_or_error = self._receiver.recv()
        except EOFError:
            raise FedledgerError(
                f"The {self._log_file.stem} stopped. See {self._log_file}."
            ) from None
        if not has_started:
            raise FedledgerError(url_or_error)
        return str(url_or_error)

    def terminate(self) -> None:
        self._process.terminate()

    def join_or_kill(self) -> None:
        self._process.join(_STOP_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.join()

    def _run_in_child(self, run: Callable[..., None], sender: Connection, parent_pid: int) -> None:
        with self._log_file.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            run(parent=parent_pid, on_ready=lambda url: sender.send((True, url)))
        except FedledgerError as error:
            sender.send((False, str(error)))


def _create_consortium(
    directory: LocalConsortiumDirectory, bank_count: int, children: list[_ChildProcess]
) -> RunningConsortium:
    """Append each process to `children` as it starts, so the caller can stop it after an error."""

    def start_child(name: str, run: Callable[..., None]) -> _ChildProcess:
        children.append(_ChildProcess(run, directory.get_log_file(name)))
        return children[-1]

    directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    chain = start_child("chain", partial(run_chain, directory.chain_directory, ServerConfig()))
    identities = {f"bank-{number}": Identity() for number in range(1, bank_count + 1)}
    consortium = deploy(
        chain.wait_for_url(),
        [identity.to_public(name) for name, identity in identities.items()],
        "http://127.0.0.1",  # The hub's port is known only after it has read the consortium file.
        Identity().address,
        rpc_token=ChainDirectory(directory.chain_directory).read_token(),
    )
    consortium.save(directory.consortium_file)
    hub = start_child(
        "hub", partial(run_hub, directory.consortium_file, directory.hub_directory, ServerConfig())
    )
    consortium = consortium.model_copy(update={"hub_url": hub.wait_for_url()})
    consortium.save(directory.consortium_file)

    started_nodes = []
    for name, identity in identities.items():
        node_directory = NodeDirectory(directory.get_node_directory(name))
        settings = NodeSettings(node_directory.path, RandomSecret())
        save_identity(node_directory.keystore, identity, settings.secret)
        consortium.save(node_directory.consortium_file)
        started_nodes.append((name, node_directory, start_child(name, partial(run_node, settings))))
    nodes = [
        LocalNode(name, child.wait_for_url(), str(node_directory.admin_token_file), child.pid)
        for name, node_directory, child in started_nodes
    ]
    return RunningConsortium(consortium.id, nodes, chain.pid, hub.pid)


def _stop_children(children: list[_ChildProcess]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for child in children:
        child.terminate()
    for child in children:
        child.join_or_kill()


def _write_response(document: object) -> None:
    with suppress(BrokenPipeError):  # The caller has exited, so standard input has ended too.
        os.write(1, json.dumps(document).encode() + b"\n")


def main() -> None:
    """Read `[directory, bank_count]` from standard input, respond, and run until the input ends."""
    reduce_gc_frequency()
    warm_up_kernels()
    gc.freeze()  # Otherwise each child's collector would write to, and so copy, every shared page.
    if not (request := sys.stdin.readline()):
        return
    path, bank_count = json.loads(request)
    children: list[_ChildProcess] = []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        running = _create_consortium(LocalConsortiumDirectory(Path(path)), bank_count, children)
        _write_response(asdict(running))
        sys.stdin.read()
    except (FedledgerError, OSError) as error:
        _write_response({"error": str(error)})
    finally:
        _stop_children(children)


if __name__ == "__main__":
    main()
