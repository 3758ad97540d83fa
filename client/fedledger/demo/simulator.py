"""Simulated card transactions, for a demo without data.

In the training period, each group of customers is hit by one fraud pattern. In the test period,
every pattern hits every group, so a model trained on one bank's rows misses most of them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedledger_node.features.task import Task
from fedledger_node.statistics.arrays import Int64Array

LABEL = "is_fraud"
TIME = "time"
CARD = "card"

_SECONDS_PER_DAY = 86_400
_START_TIMESTAMP = 1_767_225_600  # 2026-01-01
_TEST_PERIOD_FRACTION = 0.3
_VICTIM_FRACTION = 0.17  # The fraction of cards with fraud, over all days.

# For each category: its fraction of all purchases, its typical amount, and the fraction online.
_CATEGORIES = {
    "grocery": (0.28, 30, 0.05),
    "fuel": (0.11, 45, 0.0),
    "restaurant": (0.18, 22, 0.15),
    "clothing": (0.10, 60, 0.45),
    "electronics": (0.05, 150, 0.6),
    "travel": (0.05, 180, 0.7),
    "digital": (0.10, 9, 1.0),
    "cash": (0.09, 80, 0.0),
    "gift_cards": (0.04, 35, 0.4),
}
_CHANNELS = ("online", "chip", "contactless", "stripe")

_ColumnArrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class _FraudPattern:
    """The parameters of a burst of fraudulent payments on one card."""

    categories: tuple[str, ...]
    channel: str
    amount: float
    hours: tuple[float, float]
    minutes_apart: float
    distance_km: float


_FRAUD_PATTERNS = {
    "card testing": _FraudPattern(("digital",), "online", 2, (0, 24), 3, np.nan),
    "cloned card": _FraudPattern(("cash", "fuel"), "stripe", 160, (6, 22), 150, 1_500),
    "account takeover": _FraudPattern(("electronics", "travel"), "online", 650, (0, 4), 35, np.nan),
    "stolen wallet": _FraudPattern(("grocery", "restaurant"), "contactless", 42, (19, 23), 9, 25),
    "gift card scam": _FraudPattern(("gift_cards",), "chip", 220, (9, 16), 70, 5),
}


@dataclass(frozen=True)
class Simulation:
    """Simulated transactions, partitioned by bank and split by time, and a task for them."""

    banks: list[pl.DataFrame]
    """Each bank's training rows, from the first 70% of the days."""
    later: list[pl.DataFrame]
    """Each bank's test rows. Their history features need the training rows."""
    task: Task
    """The task, without a category key. `task.with_key()` adds one."""


def simulate(banks: int = 5, seed: int = 0, cards: int = 2_500, days: int = 50) -> Simulation:
    """Simulate about one transaction for each card and day.

    Args:
        banks: The number of banks. For up to five banks, the pooled rows are identical.
        seed: The seed of the random number generator.
        cards: The number of cards over all banks.
        days: The length of the simulated period.

    Returns:
        Each bank's training and test rows, and a task.
    """
    rng = np.random.default_rng(seed)
    card_groups = np.arange(cards) % max(banks, len(_FRAUD_PATTERNS))
    test_start_timestamp = (
        _START_TIMESTAMP + round(days * (1 - _TEST_PERIOD_FRACTION)) * _SECONDS_PER_DAY
    )
    parts = [_simulate_purchases(rng, card_groups, days), *_simulate_frauds(rng, card_groups, days)]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    table = pl.DataFrame(
        {
            TIME: pl.from_epoch(pl.Series(_START_TIMESTAMP + columns["second"].astype(np.int64))),
            CARD: pl.Series([f"card-{card:06}" for card in range(cards)]).gather(columns["card"]),
            "amount": columns["amount"].round(2),
            "category": pl.Series(list(_CATEGORIES)).gather(columns["category"]),
            "channel": pl.Series(_CHANNELS).gather(columns["channel"]),
            "distance_km": pl.Series(columns["distance"].round(1), nan_to_null=True),
            LABEL: columns["fraud"].astype(np.int8),
            "bank": card_groups[columns["card"]] % banks,
        }
    ).sort(TIME, maintain_order=True)
    bank_tables = [table.filter(bank=bank).drop("bank") for bank in range(banks)]
    is_test_period = pl.col(TIME).dt.epoch("s") >= test_start_timestamp
    return Simulation(
        [rows.filter(~is_test_period) for rows in bank_tables],
        [rows.filter(is_test_period) for rows in bank_tables],
        _build_task(),
    )


def _simulate_purchases(
    rng: np.random.Generator, card_groups: Int64Array, days: int
) -> _ColumnArrays:
    """Simulate legitimate rows. Groups differ in spending, shopping hours and travel frequency."""
    group_count = card_groups.max() + 1
    spending_scale, peak_hour, travel_probability = (
        rng.permutation(np.linspace(low, high, group_count))[card_groups]
        for low, high in ((0.7, 1.5), (12.5, 16.5), (0.02, 0.07))
    )
    spending_scale *= rng.lognormal(0, 0.35, len(card_groups))
    purchase_counts = rng.poisson(rng.gamma(5, days / 5, len(card_groups)))
    card = np.repeat(np.arange(len(card_groups)), purchase_counts)
    row_count = len(card)
    category_table = np.array(list(_CATEGORIES.values()))
    category_probabilities, typical_amounts, online_probabilities = category_table.T
    category = rng.choice(len(category_probabilities), row_count, p=category_probabilities)
    offset_hours = rng.integers(0, days, row_count) * 24 + rng.normal(peak_hour[card], 4) % 24
    offset_seconds = offset_hours * 3_600
    # Legitimate customers also sometimes pay twice within minutes.
    repeat_indices = np.flatnonzero((rng.random(row_count - 1) < 0.1) & (card[1:] == card[:-1]))
    repeat_delays = rng.exponential(1_200, len(repeat_indices))
    offset_seconds[repeat_indices + 1] = offset_seconds[repeat_indices] + repeat_delays
    in_person_channel = rng.choice([1, 2, 3], row_count, p=[0.45, 0.49, 0.06])
    channel = np.where(rng.random(row_count) < online_probabilities[category], 0, in_person_channel)
    is_travelling = rng.random(row_count) < travel_probability[card]
    distance = rng.lognormal(np.where(is_travelling, 6.2, 1.6), 1)
    amount = typical_amounts[category] * spending_scale[card] * rng.lognormal(0, 0.7, row_count)
    return {
        "card": card,
        "second": offset_seconds,
        "amount": amount,
        "category": category,
        "channel": channel,
        "distance": np.where(channel == 0, np.nan, distance),
        "fraud": np.zeros(row_count, bool),
    }


def _simulate_frauds(
    rng: np.random.Generator, card_groups: Int64Array, days: int
) -> list[_ColumnArrays]:
    """Simulate one burst for each victim card, and return the rows of each fraud pattern."""
    victims = rng.choice(
        len(card_groups), round(_VICTIM_FRACTION * len(card_groups)), replace=False
    )
    day = rng.integers(0, days - 1, len(victims))
    is_test_period = day >= round(days * (1 - _TEST_PERIOD_FRACTION))
    pattern_indices = np.where(
        is_test_period, rng.integers(0, len(_FRAUD_PATTERNS), len(day)), card_groups[victims]
    )
    parts = []
    for pattern_index, pattern in enumerate(_FRAUD_PATTERNS.values()):
        burst_indices = np.flatnonzero(pattern_indices % len(_FRAUD_PATTERNS) == pattern_index)
        burst_lengths = rng.integers(2, 8, len(burst_indices))
        row_bursts = np.repeat(burst_indices, burst_lengths)
        start_hour = np.repeat(
            day[burst_indices] * 24 + rng.uniform(*pattern.hours, len(burst_indices)), burst_lengths
        )
        minutes = (
            rng.random(len(row_bursts))
            * np.repeat(burst_lengths, burst_lengths)
            * pattern.minutes_apart
        )
        categories = [list(_CATEGORIES).index(name) for name in pattern.categories]
        parts.append(
            {
                "card": victims[row_bursts],
                "second": start_hour * 3_600 + minutes * 60,
                "amount": pattern.amount * rng.lognormal(0, 0.45, len(row_bursts)),
                "category": rng.choice(categories, len(row_bursts)),
                "channel": np.full(len(row_bursts), _CHANNELS.index(pattern.channel)),
                "distance": pattern.distance_km * rng.lognormal(0, 0.6, len(row_bursts)),
                "fraud": np.ones(len(row_bursts), bool),
            }
        )
    return parts


def _build_task() -> Task:
    history_step = {"step": "history", "name": "card", "by": [CARD], "of": "amount"}
    return Task.model_validate(
        {
            "label": LABEL,
            "time": TIME,
            "card": CARD,
            "columns": {TIME: "timestamp", CARD: "identifier"}
            | dict.fromkeys(["amount", "distance_km"], "number")
            | dict.fromkeys(["category", "channel"], "category"),
            "steps": [
                {"step": "time_part", "name": "hour", "of": TIME, "part": "hour"},
                history_step
                | {"statistics": ["count", "ratio", "since_last"], "windows": ["1h", "14d"]},
            ],
            "features": [
                *("amount", "distance_km", "hour"),
                {"name": "category", "categories": list(_CATEGORIES)},
                {"name": "channel", "categories": _CHANNELS},
                *("card_count_1h", "card_ratio_14d", "card_since_last"),
            ],
        }
    )
