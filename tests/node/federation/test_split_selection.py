"""`Federation.select` under masks: what the banks get, and what the hub sees and can do."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr

from fedledger_node.federation import secure_aggregation
from fedledger_node.federation.homomorphic import Encrypting
from fedledger_node.federation.keys import MAX_WEIGHT_DEVIATION, derive_bank_weight
from fedledger_node.federation.seam import COUNT, PUBLIC, Alone, Candidates
from fedledger_registry.errors import IntegrityError
from tests.support.banks import MemoryHub, run_banks

SENSITIVITY = 1000


def make_parts(bank_count=3, shape=(20, 3, 50), seed=0, rows=10_000):
    values = np.random.default_rng(seed).integers(0, rows * SENSITIVITY, (bank_count, *shape))
    values[:, :, 0] -= rows * SENSITIVITY // 2
    return [Candidates(part, SENSITIVITY, SENSITIVITY, 20 * SENSITIVITY) for part in values]


def pool(parts):
    return replace(parts[0], values=sum(part.values for part in parts))


def select(candidates, federation):
    winners, totals = federation.select(candidates, [(np.array([[1, 2]]), PUBLIC)])
    assert [total.tolist() for total in totals] == [
        [[federation.bank_count, 2 * federation.bank_count]]
    ]
    return winners


def record_hub_view(parts, program=select, **options):
    """Return the totals of the candidates as the hub sees them, for each step."""
    hub = MemoryHub(len(parts), record=True)
    run_banks(program, parts, 1.0, hub=hub, **options)
    shape = parts[0].values.shape
    totals = [np.add.reduce(vectors)[: np.prod(shape)] for vectors in hub.received[1:]]
    return [total.view(np.int64).reshape(shape) for total in totals]


@settings(max_examples=10)
@given(st.integers(3, 6), st.integers(0, 3), st.integers(0, 99))
def test_noiseless_winners_equal_pooled_winners_even_with_ties(bank_count, group_count, seed):
    parts = make_parts(bank_count, (group_count, 3, 4), seed)
    parts = [replace(part, values=np.tile(part.values, 3)) for part in parts]
    expected = select(pool(parts), Alone())
    assert all(np.array_equal(winners, expected) for winners in run_banks(select, parts))


@pytest.mark.parametrize("rows", [10_000, 2**25])
@pytest.mark.parametrize("wrap_transport", [lambda keys, transport: transport, Encrypting])
def test_blinded_winners_are_the_best_with_the_stated_noise(rows, wrap_transport):
    parts = make_parts(5, (400, 3, 8), rows=rows)
    winners, *others = run_banks(select, parts, 1.0, wrap_transport=wrap_transport)
    assert all(np.array_equal(winners, other) for other in others)

    expected = select(pool(parts), Alone())
    is_best = winners[:, 0] == expected[:, 0]
    assert is_best.mean() > 0.99
    noise = (winners - expected)[is_best, 1:] / SENSITIVITY
    assert noise.std(axis=0) == pytest.approx([1.25**0.5] * 3, rel=0.15)


def test_large_selection_is_sent_in_chunks(monkeypatch):
    monkeypatch.setattr(secure_aggregation, "_MAX_MESSAGE_CANDIDATES", 400)
    parts = make_parts()
    hub = MemoryHub(3, record=True)
    assert np.array_equal(run_banks(select, parts, hub=hub)[0], select(pool(parts), Alone()))
    assert len(hub.received) == 1 + 3


def test_hub_sees_neither_order_nor_sign_nor_scale_nor_common_factor():
    parts = make_parts(shape=(40, 3, 300))
    # The candidates are in ascending order, positive, and equal in all groups.
    ramp = np.broadcast_to(np.arange(300, 600) * 100 * SENSITIVITY, (40, 300))
    values = np.stack([ramp, *[np.full_like(ramp, 10**4 * SENSITIVITY)] * 2], axis=1)
    (view,) = record_hub_view([replace(part, values=values) for part in parts])

    ranks = view[:, 0].astype(float) ** 2 / view[:, 1] / view[:, 2]
    assert abs(spearmanr(ranks.ravel(), ramp.ravel()).statistic) < 0.05
    assert (
        abs(
            spearmanr(
                ranks.ravel(), view[:, 1].ravel() / np.repeat(view[:, 1].mean(axis=1), 300)
            ).statistic
        )
        < 0.05
    )
    assert (view[:, 0] < 0).mean() == pytest.approx(0.5, abs=0.03)
    assert np.ptp(np.log2(ranks.max(axis=1))) > 10
    assert np.ptp(np.log2(view[:, 1]), axis=1).min() > 18
    assert np.median(np.gcd.reduce(view, axis=1)) == 1


def test_repeated_selection_reuses_no_blinding_value():
    def select_twice(candidates, federation):
        return select(candidates, federation), select(candidates, federation)

    first, second = record_hub_view(make_parts(), select_twice)
    assert np.isclose(first, second, rtol=0.01).mean() < 0.01


def test_replay_with_the_same_keys_sends_the_same_candidates():
    first, second, other_keys = (record_hub_view(make_parts(), seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, second) and not np.array_equal(first, other_keys)


@pytest.mark.parametrize(
    ("index", "change", "victims", "cause"),
    [
        (0, 50, {0, 1, 2}, "outside a group"),
        (0, 2**63, {0, 1, 2}, "outside a group"),
        (80, 1, {0, 1, 2}, "checksum"),  # The plain sum after the 20 winners.
        (1, 1, {2}, "checksum"),  # Banks that got different winners fail in the next exchange.
    ],
)
def test_altered_response_is_detected(index, change, victims, cause):
    def alter_total(step, roster_index, total):
        if step == 1 and roster_index in victims:
            total[index : index + 1] += np.uint64(change)
        return total

    def select_and_sum(candidates, federation):
        return select(candidates, federation), federation.sum(np.zeros(1, np.int64), COUNT)

    with pytest.raises(IntegrityError, match=cause):
        run_banks(select_and_sum, make_parts(), 1.0, hub=MemoryHub(3, alter_total))


def test_bank_weight_is_uniform_and_depends_only_on_secret_and_roster():
    weights = np.array([derive_bank_weight(b"secret", b"%d" % roster) for roster in range(500)])
    assert np.abs(weights - 1).max() <= MAX_WEIGHT_DEVIATION
    assert weights.std() == pytest.approx(MAX_WEIGHT_DEVIATION / 3**0.5, rel=0.1)
    assert derive_bank_weight(b"secret", b"0") == weights[0] != derive_bank_weight(b"other", b"0")


@pytest.mark.parametrize(("noise_multiplier", "weight"), [(1.0, 1.2), (0.0, 1.0)])
def test_bank_weight_applies_only_to_noisy_totals(noise_multiplier, weight):
    def program(candidates, federation):
        counts = np.array([10**6])
        return federation.select(candidates, [(counts, COUNT), (counts, PUBLIC)])

    parts = make_parts(shape=(1, 3, 2))
    winners, totals = run_banks(program, parts, noise_multiplier, bank_weights=[1.2] * 3)[0]
    assert np.ravel(totals) == pytest.approx([3e6 * weight, 3e6], abs=5)
    expected = select(pool(parts), Alone())[0, 1:] * weight
    assert winners[0, 1:] == pytest.approx(expected, abs=5 * SENSITIVITY)
