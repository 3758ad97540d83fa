import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger_node.federation import homomorphic
from fedledger_node.federation.homomorphic import MAX_BANKS, Encrypting
from fedledger_node.federation.keys import RoundKeys
from fedledger_node.federation.seam import PUBLIC
from fedledger_node.training.plan import Plan
from fedledger_registry import errors
from fedledger_registry.replay.policy import Policy
from tests.support.banks import MemoryHub, run_banks


class EchoHub:
    """Returns a fixed `response`, or else the sum of `bank_count` copies of the ciphertext.

    Identical ciphertexts are the worst case for the encryption noise.
    """

    def __init__(self, bank_count=1, response=None):
        self.received = []
        self._bank_count = np.uint64(bank_count)
        self._response = response

    def exchange(self, vector):
        self.received.append(vector.copy())
        return vector * self._bank_count if self._response is None else self._response


def make_keys(roster_key=b"r" * 32, bank_count=3):
    return RoundKeys(0, dict.fromkeys(range(1, bank_count), b""), roster_key, b"")


def sum_without_noise(vector, federation):
    return federation.sum(vector, PUBLIC)


@pytest.mark.parametrize("bank_count", [8, 9, MAX_BANKS])
@settings(max_examples=20)
@given(st.integers(0, 7000), st.sampled_from([0, 2**32 - 1, 2**64 - 1, None]))
def test_largest_roster_of_each_packing_sums_exactly_modulo_2_64(bank_count, size, value):
    vector = np.random.default_rng(size).integers(0, 2**64, size, np.uint64)
    if value is not None:
        vector[:] = value
    total = Encrypting(make_keys(bank_count=bank_count), EchoHub(bank_count)).exchange(vector)
    assert np.array_equal(total, vector * np.uint64(bank_count))


def test_long_vector_is_sent_in_chunks(monkeypatch):
    monkeypatch.setattr(homomorphic, "_CHUNK_LENGTH", 2048)
    hub = EchoHub()
    vector = np.arange(5000, dtype=np.uint64)
    assert np.array_equal(Encrypting(make_keys(), hub).exchange(vector), vector)
    assert len(hub.received) == 3


def test_banks_share_the_secret_key_but_not_the_encryption_randomness():
    hub = EchoHub()
    zeros = np.zeros(1024, np.uint64)
    for _ in range(2):
        transport = Encrypting(make_keys(), hub)
        transport.exchange(zeros)
        transport.exchange(zeros)
    assert len(np.unique(hub.received)) == 4 * 8192
    assert not Encrypting(make_keys(), EchoHub(response=hub.received[0])).exchange(zeros).any()
    assert Encrypting(make_keys(b"x" * 32), EchoHub(response=hub.received[0])).exchange(zeros).all()


def test_decrypting_another_banks_ciphertext_yields_only_masked_values():
    hub = MemoryHub(3, record=True)
    vectors = np.arange(30).reshape(3, 10)
    captured_keys = []

    def capture_keys(round_keys, relay):
        captured_keys.append(round_keys)
        return Encrypting(round_keys, relay)

    totals = run_banks(sum_without_noise, vectors, hub=hub, wrap_transport=capture_keys)
    assert np.array_equal(totals, [vectors.sum(axis=0)] * 3)
    decrypted = Encrypting(captured_keys[0], EchoHub(response=hub.received[1][1])).exchange(
        np.zeros(10, np.uint64)
    )
    assert (np.abs(decrypted.view(np.int64)) > 2**32).all()


@pytest.mark.parametrize("alter", [lambda total: total + np.uint64(2**30), lambda total: total[1:]])
def test_altered_ciphertext_is_detected(alter):
    hub = MemoryHub(3, lambda step, roster_index, total: alter(total) if step else total)
    with pytest.raises(errors.IntegrityError):
        run_banks(sum_without_noise, np.eye(3, dtype=int), hub=hub, wrap_transport=Encrypting)


def test_roster_over_max_banks_is_rejected():
    Encrypting(make_keys(bank_count=MAX_BANKS), EchoHub())
    with pytest.raises(errors.ConflictError, match="256 banks"):
        Encrypting(make_keys(bank_count=MAX_BANKS + 1), EchoHub())


@pytest.mark.parametrize("mode", ["joint", "averaged"])
def test_homomorphic_plan_does_not_make_updates_visible(mode):
    assert not Plan.create("logistic_regression", mode, {}, "homomorphic").updates_visible


def test_require_homomorphic_rejects_plans_with_unencrypted_sums():
    policy = Policy(
        model="fraud",
        participants=list("abc"),
        task="0" * 64,
        expires=datetime.now(UTC),
        families=["boosted_trees", "ensemble"],
        aggregations=["homomorphic"],
        require_homomorphic=True,
    )
    Plan.create("boosted_trees", "joint", {}, "homomorphic").check_against(policy)
    Plan.create("ensemble", "joint", {}, members=[1, 2]).check_against(
        policy
    )  # An ensemble needs no sums.
    with pytest.raises(errors.ConflictError, match="requires that every sum"):
        Plan.create("boosted_trees", "joint", {}).check_against(policy)


def test_node_imports_without_tenseal_and_first_use_gives_an_install_hint():
    program = "import sys; sys.modules['tenseal'] = None; import fedledger.client, "
    program += (
        "fedledger_node.api.server; print('up'); import fedledger_node.federation.homomorphic"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "up\n"
    assert "pip install" in result.stderr.splitlines()[-1]
