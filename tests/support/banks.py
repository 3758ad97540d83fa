"""Several banks in one process, each in a thread, that use the real secure aggregation."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np

from fedledger_node.federation.keys import derive_public_key, exchange_round_keys
from fedledger_node.federation.seam import Alone
from fedledger_node.federation.secure_aggregation import Masked
from fedledger_registry.selection import NO_SELECTION, reduce_total


class MemoryHub:
    """An in-process hub that adds one vector from each bank.

    Args:
        bank_count: The number of banks on the roster.
        alter_total: Simulates a dishonest hub. It gets the step (0 is the key exchange), the
            bank's roster index and the total, and returns the total that this bank receives.
        record: Whether to keep each step's vectors in `received`.
    """

    def __init__(self, bank_count, alter_total=None, record=False):
        self.received = []
        self._alter_total = alter_total
        self._record = record
        self._vectors = [None] * bank_count
        self._step = -1
        self._barrier = threading.Barrier(bank_count, self._add_vectors, timeout=120)

    def connect(self, roster_index):
        """Return the transport of the bank at `roster_index`."""
        exchange = partial(self._exchange, roster_index)
        return SimpleNamespace(exchange=exchange, select=exchange)

    def close(self):
        """Make every waiting and future exchange raise `BrokenBarrierError`."""
        self._barrier.abort()

    def _exchange(self, roster_index, vector, shape=NO_SELECTION):
        self._shape = shape
        self._vectors[roster_index] = vector
        self._barrier.wait()
        total = self._total.copy()
        return self._alter_total(self._step, roster_index, total) if self._alter_total else total

    def _add_vectors(self):
        self._step += 1
        self._total = reduce_total(np.add.reduce(self._vectors), self._shape)
        if self._record:
            self.received.append([vector.copy() for vector in self._vectors])


def derive_round_secret(seed, roster_index):
    """Return a reproducible round secret for the bank at `roster_index`."""
    return hashlib.sha256(f"{seed} {roster_index}".encode()).digest()


def run_banks(
    program,
    inputs,
    noise_multiplier=0.0,
    seed=0,
    hub=None,
    wrap_transport=lambda keys, transport: transport,
    bank_weights=None,
):
    """Run `program(bank_input, federation)` concurrently for each of the `inputs`.

    Args:
        program: The function that each bank runs.
        inputs: One value for each bank. A single bank runs alone, without noise.
        noise_multiplier: The scale of the noise on each sum.
        seed: The seed of the banks' round secrets.
        hub: The `MemoryHub` to use instead of a new one.
        wrap_transport: Gets a bank's keys and transport, and returns the transport for its sums.
        bank_weights: Each bank's secret weight, if not 1.

    Returns:
        The result of each bank.
    """
    bank_count = len(inputs)
    if bank_count == 1:
        return [program(inputs[0], Alone())]
    hub = hub or MemoryHub(bank_count)
    secrets = [derive_round_secret(seed, index) for index in range(bank_count)]
    roster = [derive_public_key(secret) for secret in secrets]

    def run_bank(index):
        try:
            transport = hub.connect(index)
            keys = exchange_round_keys(secrets[index], roster, b"plan", transport)
            weight = bank_weights[index] if bank_weights else 1.0
            transport = wrap_transport(keys, transport)
            return program(
                inputs[index], Masked(keys, transport, noise_multiplier, bank_weight=weight)
            )
        except BaseException:
            hub.close()
            raise

    with ThreadPoolExecutor(bank_count) as pool:
        futures = [pool.submit(run_bank, index) for index in range(bank_count)]
    # Report the bank that failed first, not those that its failure interrupted.
    for future in futures:
        if future.exception() and not isinstance(future.exception(), threading.BrokenBarrierError):
            raise future.exception()
    return [future.result() for future in futures]
