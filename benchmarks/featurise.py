"""Time reading Sparkov and computing its features against pandas, and at a tenth of the size.

    python -m benchmarks.featurise sparkov_train.parquet

Both implementations read only the columns that they need, and must produce the same matrix.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl

from benchmarks.inputs import SPARKOV_HISTORY_TASK_FILE
from fedledger_node.data.reading import read_table
from fedledger_node.features.fitting import fit_pipeline
from fedledger_node.features.prepare import prepare
from fedledger_node.features.rows import Matrix
from fedledger_node.features.task import Task
from fedledger_node.federation.seam import Alone

TASK = Task.load(SPARKOV_HISTORY_TASK_FILE)
TIME_COLUMN = "trans_date_trans_time"
CARD_COLUMN = "cc_num"
SECONDS_PER_YEAR = 31_556_952
WRITERS_BY_SUFFIX = {".parquet": pl.DataFrame.write_parquet, ".csv": pl.DataFrame.write_csv}


class FeatureTiming(NamedTuple):
    """The minimum times of an implementation, and the matrix that it computed."""

    wall_seconds: float
    cpu_seconds: float
    features: Matrix

    def format_seconds(self) -> str:
        """Return the wall-clock time, followed by the CPU time in parentheses."""
        return f"{self.wall_seconds:.2f} ({self.cpu_seconds:.2f})"

    def format_ratios(self, baseline: FeatureTiming) -> str:
        """Return both times as multiples of those of `baseline`."""
        wall_ratio = self.wall_seconds / baseline.wall_seconds
        return f"{wall_ratio:.2f} ({self.cpu_seconds / baseline.cpu_seconds:.2f})"


def compute_fedledger_features(path: Path) -> Matrix:
    """Read `path` and compute the task's features with Fedledger."""
    prepared = prepare(TASK, read_table(path, schema=TASK))
    return fit_pipeline(TASK, prepared, Alone()).transform(prepared)


def compute_pandas_features(path: Path) -> Matrix:
    """Read `path` and compute the task's features with pandas."""
    columns = [*TASK.columns, TASK.label, TASK.id]
    if path.suffix == ".csv":
        table = pd.read_csv(path, usecols=columns, engine="pyarrow")
    else:
        table = pd.read_parquet(path, columns=columns)
    table[TIME_COLUMN] = pd.to_datetime(table[TIME_COLUMN])
    table["hour"] = table[TIME_COLUMN].dt.hour
    age = table[TIME_COLUMN] - pd.to_datetime(table["dob"])
    table["age"] = age.dt.total_seconds() // SECONDS_PER_YEAR
    for spec in TASK.features:
        if spec.categories:
            table[spec.name] = pd.Index(spec.categories).get_indexer(table[spec.name].str.lower())

    event_columns = [CARD_COLUMN, TIME_COLUMN, "amt"]
    events = table[event_columns].sort_values([CARD_COLUMN, TIME_COLUMN], kind="stable")
    by_card = events.groupby(CARD_COLUMN)
    for window in ("1h", "1d", "7d", "30d"):
        amounts = by_card.rolling(window.replace("d", "D"), on=TIME_COLUMN, closed="left")["amt"]
        if window == "30d":
            events["usual_mean_30d"] = amounts.mean().to_numpy()
        else:
            events[f"card_count_{window}"] = amounts.count().fillna(0).to_numpy()
            events[f"card_mean_{window}"] = amounts.mean().to_numpy()
            events[f"card_max_{window}"] = amounts.max().to_numpy()
    events["usual_ratio_30d"] = events["amt"] / events["usual_mean_30d"]
    events["card_since_last"] = by_card[TIME_COLUMN].diff().dt.total_seconds()
    events["card_previous"] = by_card["amt"].shift()
    table = table.join(events.drop(columns=event_columns))
    return table[[spec.name for spec in TASK.features]].to_numpy(np.float32).T


def time_features(
    compute_features: Callable[[Path], Matrix], path: Path, repeats: int
) -> FeatureTiming:
    """Time `repeats` calls of `compute_features` on `path`, after a warm-up call."""
    features = compute_features(path)
    wall_durations = []
    cpu_durations = []
    for _ in range(repeats):
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        compute_features(path)
        wall_durations.append(time.perf_counter() - wall_start)
        cpu_durations.append(time.process_time() - cpu_start)
    return FeatureTiming(min(wall_durations), min(cpu_durations), features)


def main() -> None:
    """Compare the implementations on Parquet and on CSV."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="Sparkov's rows, as Parquet.")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    table = pl.read_parquet(options.file)
    print(f"{table.height:,} rows; wall-clock seconds (CPU seconds)")
    with tempfile.TemporaryDirectory() as directory:
        for suffix, write_table in WRITERS_BY_SUFFIX.items():
            full_file = Path(directory, "full" + suffix)
            subset_file = Path(directory, "subset" + suffix)
            write_table(table, full_file)
            write_table(table.head(table.height // 10), subset_file)
            timing = time_features(compute_fedledger_features, full_file, options.repeats)
            pandas_timing = time_features(compute_pandas_features, full_file, options.repeats)
            subset_timing = time_features(compute_fedledger_features, subset_file, options.repeats)
            # A few rows differ: in pandas, a card's history includes rows of the same second.
            is_equal = np.isclose(
                timing.features, pandas_timing.features, rtol=1e-5, equal_nan=True
            )
            if (equal_fraction := is_equal.all(axis=0).mean()) < 0.999:
                raise SystemExit(f"Only {equal_fraction:.2%} of the rows have the same features.")
            print(
                f"{suffix:9}Fedledger {timing.format_seconds()}, "
                f"pandas {pandas_timing.format_seconds()}: "
                f"ratio {timing.format_ratios(pandas_timing)}; "
                f"ten times the rows take {timing.format_ratios(subset_timing)} times as long"
            )


if __name__ == "__main__":
    main()
