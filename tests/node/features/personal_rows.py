"""Simulated transactions with invented personal data, in the column layout of Sparkov."""

import string

import numpy as np
import polars as pl

CATEGORIES = ["grocery_pos", "gas_transport", "shopping_net", "entertainment", "personal_care"]


def simulate_sparkov_rows(row_count=20_000, card_count=600, merchant_count=300):
    """Return seeded rows whose personal values are too long to occur in other bytes by chance."""
    rng = np.random.default_rng(0)

    def make_names(count):
        letters = rng.choice(list(string.ascii_lowercase), (count, 10))
        return ["".join(name).title() for name in letters]

    birth_days = pl.Series(rng.integers(-10_000, 10_000, card_count))
    customers = pl.DataFrame(
        {
            "cc_num": rng.integers(4 * 10**15, 5 * 10**15, card_count),
            "first": make_names(card_count),
            "last": make_names(card_count),
            "gender": rng.choice(["F", "M"], card_count),
            "street": [f"{rng.integers(1, 999)} {name} Road" for name in make_names(card_count)],
            "dob": pl.from_epoch(birth_days, "d").cast(pl.String),
        }
    )
    is_fraud = rng.random(row_count) < 0.03
    times = pl.Series(np.sort(rng.integers(1_700_000_000, 1_705_000_000, row_count)))
    return customers[rng.integers(0, card_count, row_count)].with_columns(
        trans_date_trans_time=pl.from_epoch(times),
        merchant=rng.choice([f"{name} Ltd" for name in make_names(merchant_count)], row_count),
        category=rng.choice(CATEGORIES, row_count),
        amt=rng.lognormal(3.5 + 1.5 * is_fraud, 1).round(2),
        is_fraud=is_fraud.astype(np.int8),
    )
