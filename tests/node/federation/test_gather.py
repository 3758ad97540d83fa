"""All-gather of the banks' updates, for agreements that make updates visible."""

import numpy as np
import pytest

from fedledger_node.federation import gather as gather_module
from fedledger_node.federation.gather import AllGatherFederation, all_gather, all_gather_bytes
from fedledger_node.federation.seam import UNBOUNDED, Sensitivity
from fedledger_registry.errors import ConflictError, IntegrityError, TooLargeError
from tests.node.learning.banks import make_policy, run_visible
from tests.support.banks import MemoryHub, run_banks

UPDATES = [np.array(vector, np.int64) for vector in ([1, -2, 3], [], [2**50])]


def test_banks_receive_exact_updates_and_hub_sees_none(monkeypatch):
    monkeypatch.setattr(gather_module, "_CHUNK_LENGTH", 3)
    hub = MemoryHub(3, record=True)
    for slots in run_visible(all_gather, UPDATES, noise_multiplier=1, hub=hub):
        assert [slot.tolist() for slot in slots] == [update.tolist() for update in UPDATES]
    for sent in hub.received[1:]:
        assert not np.isin([*sent, np.add.reduce(sent)], [0, 1, 3]).any()


def test_gather_bytes_preserves_any_length():
    contents = [b"", b"\xff" * 6, b"seven\0\0", bytes(range(256))]
    assert run_visible(all_gather_bytes, contents) == [contents] * 4


def test_gather_requires_visible_updates():
    hub = MemoryHub(3, record=True)
    with pytest.raises(ConflictError, match="updates_visible"):
        run_banks(all_gather, UPDATES, hub=hub)
    # The hub may have received only the roster key exchange.
    assert len(hub.received) <= 1
    with pytest.raises(ConflictError, match="updates_visible"):
        AllGatherFederation(None, None, 1, make_policy())


def test_bank_detects_modification_of_its_slot():
    def run_bank(vector, federation):
        if len(vector):
            return all_gather(vector, federation)
        federation.sum(np.zeros(3, np.int64), UNBOUNDED)
        return federation.sum(np.array([5, 0, 0, 0]), UNBOUNDED)

    with pytest.raises(IntegrityError, match="wrote into"):
        run_visible(run_bank, UPDATES)


def test_oversized_updates_are_rejected(monkeypatch):
    monkeypatch.setattr(gather_module, "MAX_WORDS", 3)
    with pytest.raises(TooLargeError, match="limit of 3"):
        run_visible(all_gather, UPDATES)


def test_two_banks_sum_exactly_and_each_adds_full_noise():
    def run_bank(vector, federation):
        return federation.sum(vector, Sensitivity(1000)), federation.noise

    ones = [np.ones(20_000, np.int64)] * 2
    assert (run_visible(run_bank, ones)[0][0] == 2).all()
    total, noise = run_visible(run_bank, ones, noise_multiplier=1)[0]
    assert total.std() / 1000 == pytest.approx(noise, rel=0.03)
    assert noise == pytest.approx(2**0.5)
