"""Time MLflow's registry on SQLite in this process, which is its fastest configuration.

    python register_mlflow.py DIRECTORY REPEATS

DIRECTORY contains `model.json`. The output is a JSON list of the median seconds to register the
model and to load it.
"""

import json
import os
import statistics
import sys
import time

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}

import mlflow
import mlflow.xgboost
import xgboost


def measure_median_seconds(function, repeats):
    """Return the median wall-clock time of `repeats` calls of `function`, after a warm-up call."""
    durations = []
    for _ in range(repeats + 1):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])


def main(directory, repeats):
    """Register and load the model in `directory`, and print the median times."""
    os.chdir(directory)
    booster = xgboost.Booster(model_file="model.json")
    mlflow.set_tracking_uri("sqlite:///mlflow.sqlite")

    def register_model():
        # Without `pip_requirements`, MLflow spends seconds inferring them.
        mlflow.xgboost.log_model(
            booster, name="fraud", registered_model_name="fraud", pip_requirements=["xgboost"]
        )

    def load_champion():
        mlflow.xgboost.load_model("models:/fraud@champion")

    with mlflow.start_run():
        register_seconds = measure_median_seconds(register_model, repeats)
    mlflow.MlflowClient().set_registered_model_alias("fraud", "champion", "1")
    print(json.dumps([register_seconds, measure_median_seconds(load_champion, repeats)]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
