"""Train or score with XGBoost on all cores, from a numeric Parquet file with the label `fraud`.

python file_xgboost.py train|score DATA_FILE MODEL_FILE
"""

import sys
from pathlib import Path

import polars as pl
import xgboost

PARAMETERS = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.1, "max_delta_step": 2}


def train_model(data_file, model_file):
    """Train 100 trees on `data_file`, and save them to `model_file`."""
    table = pl.read_parquet(data_file)
    matrix = xgboost.QuantileDMatrix(table.drop("fraud").to_numpy(), table["fraud"].to_numpy())
    xgboost.train(PARAMETERS, matrix, 100).save_model(model_file)


def score_file(data_file, model_file):
    """Return the scores that the model in `model_file` gives the rows of `data_file`."""
    features = pl.read_parquet(data_file).drop("fraud").to_numpy()
    return xgboost.Booster(model_file=model_file).inplace_predict(features)


ACTIONS = {"train": train_model, "score": score_file}

if __name__ == "__main__":
    action, data_file, model_file = sys.argv[1:]
    if (scores := ACTIONS[action](data_file, model_file)) is not None:
        pl.DataFrame({"score": scores}).write_csv(Path(model_file).with_name("xgboost-scores.csv"))
