"""The result of each step, applied through a recipe."""

import numpy as np
import polars as pl
import pytest

from fedledger_node.features.pseudonymization import PseudonymizationRecipe, pseudonymize_table
from fedledger_node.statistics import portable
from fedledger_registry.errors import InvalidInputError

KEY = "1" * 64


def apply_step(step, key=KEY, time_zone="UTC", **columns):
    time = "t" if "t" in columns else None
    recipe = PseudonymizationRecipe.model_validate(
        {"steps": [step], "time": time, "time_zone": time_zone}
    )
    return pseudonymize_table(recipe, pl.DataFrame(columns), key)


def test_bucket_step_discretizes_by_width_or_edges():
    x = [0.3, 0.39, -0.01, None]
    assert apply_step({"step": "bucket", "of": "x", "width": 0.1}, x=x)["x"].to_list() == [
        0.3,
        0.3,
        -0.1,
        None,
    ]
    by_edges = apply_step({"step": "bucket", "of": "x", "edges": [0, 0.39]}, x=x)
    assert by_edges["x"].to_list() == [1, 2, 0, None]


def test_position_step_snaps_to_cell_centre():
    step = {"step": "position", "of": ["n", "e"], "degrees": 0.5}
    assert apply_step(step, n=[48.86], e=[-2.35]).row(0) == (48.75, -2.25)


def test_ip_prefix_step_keeps_network_and_rejects_invalid_address():
    step = {"step": "ip_prefix", "of": "ip"}
    result = apply_step(step, ip=["192.0.2.77", "2001:DB8:1:2::9", "::ffff:192.0.2.1", None])
    assert result["ip"].to_list() == ["192.0.2.0/24", "2001:db8:1::/48", "192.0.2.0/24", None]
    with pytest.raises(InvalidInputError, match="Row 2, column 'ip': not an IP address"):
        apply_step(step, ip=["192.0.2.77", "192.0.2"])


def test_distance_step_matches_known_distances():
    step = {"step": "distance", "name": "km", "of": ["a", "b"], "to": ["c", "d"]}
    coordinates = {"a": [48.8566, 10, 1], "b": [2.3522, 0, 1], "c": [51.5074, -10, None]}
    km = apply_step(step, **coordinates, d=[-0.1278, 180, 1])["km"].to_list()
    assert km == [pytest.approx(343.56, abs=0.01), pytest.approx(20015.11, abs=0.01), None]


def test_age_step_gives_whole_years_at_transaction_time():
    rows = {"t": ["2020-06-10", "2020-06-20", "2020-06-20"], "b": ["1990-06-15"] * 2 + [None]}
    assert apply_step({"step": "age", "of": "b"}, **rows)["b"].to_list() == [29, 30, None]


def test_match_step_ignores_case_and_propagates_nulls():
    step = {"step": "match", "name": "same", "of": ["a", "b"]}
    assert apply_step(step, a=["FR", "DE", None], b=["fr", "US", "US"])["same"].to_list() == [
        1,
        0,
        None,
    ]


@pytest.mark.parametrize(("part", "value"), [("hour", 1), ("weekday", 0), ("day", 1), ("month", 7)])
def test_time_part_step_uses_schema_time_zone(part, value):
    step = {"step": "time_part", "of": "t", "name": "x", "part": part}
    assert apply_step(step, time_zone="Europe/Paris", t=["2024-06-30T23:30:00Z"])["x"][0] == value


def test_token_step_is_deterministic_and_keyed():
    step = {"step": "token", "of": "c"}
    cards = [4111111111111111, 42, 4111111111111111]
    tokens = apply_step(step, c=cards)["c"]
    assert tokens[0] == tokens[2] != tokens[1]
    assert tokens[0] == apply_step(step, c=["4111 1111 1111 1111"])["c"][0]
    assert not set(tokens) & set(apply_step(step, key="2" * 64, c=cards)["c"])


def test_noise_step_has_requested_deviation():
    step = {"step": "noise", "of": "x", "deviation": 3}
    noisy = apply_step(step, x=np.full(20_000, 10.0), row=np.arange(20_000))["x"]
    assert (noisy.mean(), noisy.std()) == pytest.approx((10, 3), abs=0.07)


def test_recipe_with_missing_column_is_rejected():
    with pytest.raises(InvalidInputError, match="no column 'name'"):
        apply_step({"step": "remove", "of": ["name"]}, x=[1])


def test_deterministic_math_matches_numpy():
    x = np.random.default_rng(0).normal(0, 30, 1_000)
    np.testing.assert_allclose(portable.compute_sine(x), np.sin(2 * np.pi * x), atol=1e-12)
    np.testing.assert_allclose(portable.log(np.exp(x)), x, atol=1e-13)
