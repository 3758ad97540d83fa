import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import chisquare

from fedledger_node.differential_privacy.mechanism import GaussianMechanism
from fedledger_node.federation.keys import derive_public_key, exchange_round_keys
from fedledger_node.federation.seam import COUNT, PUBLIC, Sensitivity
from fedledger_registry.errors import ConflictError, IntegrityError, TooLargeError
from tests.support.banks import MemoryHub, derive_round_secret, run_banks

ZEROS = np.zeros(20_000, np.int64)


def sum_counts(vector, federation):
    return federation.sum(vector, COUNT)


def sum_counts_twice(vector, federation):
    return sum_counts(vector, federation), sum_counts(vector, federation)


def sample_noise(sensitivity, bank_count):
    """Return a noisy total of zeros, and the deviation that the federation reports."""

    def program(vector, federation):
        return federation.sum(vector, sensitivity), federation.noise

    return run_banks(program, [ZEROS] * bank_count, noise_multiplier=1.0)[0]


def has_uniform_bytes(vector):
    return chisquare(np.bincount(vector.view(np.uint8), minlength=256)).pvalue > 1e-5


@settings(max_examples=25)
@given(
    arrays(
        np.int64,
        st.tuples(st.integers(3, 7), st.integers(0, 40)),
        elements=st.integers(-(2**59), 2**59),
    )
)
def test_every_bank_receives_the_exact_sum(vectors):
    for total in run_banks(sum_counts, list(vectors)):
        assert np.array_equal(total, vectors.sum(axis=0))


def test_vectors_and_totals_at_the_hub_are_uniformly_random():
    hub = MemoryHub(3, record=True)
    run_banks(sum_counts_twice, [ZEROS] * 3, hub=hub)

    _, first, second = hub.received
    assert not has_uniform_bytes(ZEROS)
    for vector in (*first, np.add.reduce(first), first[0] + first[1], first[0] - second[0]):
        assert has_uniform_bytes(vector)


def test_masks_differ_between_rounds():
    hubs = [MemoryHub(3, record=True) for _ in range(2)]
    for seed, hub in enumerate(hubs):
        run_banks(sum_counts, [ZEROS] * 3, seed=seed, hub=hub)
    assert has_uniform_bytes(hubs[0].received[1][1] - hubs[1].received[1][1])


@pytest.mark.parametrize("delta", [1, 2**31, 2**32, 2**48, 2**62, 2**63])
@pytest.mark.parametrize("indices", [[0], [7], [0, 1], [-1], [3, -2]])
def test_altered_total_fails_the_checksum(indices, delta):
    def alter_total(step, roster_index, total):
        if step == 1:
            total[indices] += np.uint64(delta)
        return total

    with pytest.raises(IntegrityError, match="checksum"):
        run_banks(sum_counts, [np.arange(8)] * 3, hub=MemoryHub(3, alter_total))


def test_total_of_wrong_length_is_rejected():
    hub = MemoryHub(3, lambda step, roster_index, total: total[1:] if step else total)
    with pytest.raises(IntegrityError, match="length 9 for a vector of length 10"):
        run_banks(sum_counts, [np.arange(8)] * 3, hub=hub)


def test_altered_roster_key_is_detected():
    hub = MemoryHub(3, lambda step, roster_index, total: total + np.uint64(1))
    with pytest.raises(IntegrityError, match="roster's key"):
        run_banks(sum_counts, [np.arange(8)] * 3, hub=hub)


def test_inconsistent_totals_make_the_next_sum_fail():
    """A member has given the roster key to the hub, which can thus forge a valid checksum."""
    leaked = {}

    def forge_total(step, roster_index, total):
        if step == 1 and roster_index == 2:
            delta = np.ones(len(ZEROS), np.int64)
            total += np.array([*delta, *leaked["checksum"].compute_tag(delta)]).view(np.uint64)
        return total

    def program(vector, federation):
        leaked["checksum"] = federation._checksum
        first_total = sum_counts(vector, federation)
        with pytest.raises(IntegrityError, match="different totals"):
            sum_counts(vector, federation)
        return first_total[0]

    assert run_banks(program, [ZEROS] * 3, hub=MemoryHub(3, forge_total)) == [0, 0, 1]


def test_possible_overflow_is_rejected_before_sending():
    hub = MemoryHub(5, record=True)
    with pytest.raises(TooLargeError, match="overflow"):
        run_banks(sum_counts, [np.array([2**61])] * 5, hub=hub)
    assert len(hub.received) <= 1  # Only the key exchange.


def test_roster_of_two_is_rejected():
    with pytest.raises(ConflictError, match="3 banks"):
        run_banks(sum_counts, [ZEROS] * 2)


def test_private_sum_is_rejected_if_every_bank_may_collude():
    def program(_, federation):
        return GaussianMechanism(federation, None, None, colluders=3).allocate(1, 1, 1)

    with pytest.raises(ConflictError, match=r"roster of 3 .* 3 colluders"):
        run_banks(program, [None] * 3)


def test_low_order_public_key_is_rejected():
    secret = derive_round_secret(0, 0)
    with pytest.raises(IntegrityError, match="unusable key"):
        exchange_round_keys(secret, [derive_public_key(secret), bytes(32)], b"", None)


@pytest.mark.parametrize("bank_count", [3, 5, 30])
@pytest.mark.parametrize("bound", [1, 4, 2**40])
def test_noise_of_the_other_banks_matches_the_sensitivity(bank_count, bound):
    noise, reported_deviation = sample_noise(Sensitivity(bound), bank_count)

    deviation_of_others = noise.std() * np.sqrt((bank_count - 1) / bank_count)
    assert 0.97 < deviation_of_others / bound < 1.15
    assert noise.std() / bound == pytest.approx(reported_deviation, rel=0.15)
    assert abs(noise.mean()) < 0.05 * bound


def test_public_values_get_no_noise():
    noise, _ = sample_noise(PUBLIC, 3)
    assert not noise.any()
