"""One round of Flower's bagging, in which each bank fits a single tree."""

import os
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedXgbBagging

DATA_DIRECTORY = Path(os.environ["BANK_DATA_DIRECTORY"])
server = ServerApp()
client = ClientApp()


@server.main()
def run_round(grid, context):
    """Run one round with all banks, then create the file that `start_flower.py` waits for."""
    bank_count = len(list(DATA_DIRECTORY.glob("bank-*.npz")))
    strategy = FedXgbBagging(
        fraction_evaluate=0, min_train_nodes=bank_count, min_available_nodes=bank_count
    )
    result = strategy.start(grid, ArrayRecord([np.zeros(0, np.uint8)]), num_rounds=1)
    assert result.arrays["0"].numpy().size
    (DATA_DIRECTORY / "flower.done").touch()


@client.train()
def fit_tree(message, context):
    """Fit one tree on this bank's arrays, and return it as the reply to `message`."""
    import xgboost

    arrays = np.load(DATA_DIRECTORY / f"bank-{context.node_config['bank']}.npz")
    matrix = xgboost.QuantileDMatrix(arrays["values"], arrays["labels"])
    booster = xgboost.train({"objective": "binary:logistic"}, matrix, 1)
    tree = ArrayRecord([np.frombuffer(booster.save_raw("json"), np.uint8)])
    metrics = MetricRecord({"num-examples": matrix.num_row()})
    return Message(RecordDict({"arrays": tree, "metrics": metrics}), reply_to=message)
