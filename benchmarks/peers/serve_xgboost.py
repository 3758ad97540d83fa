"""Replace this process with a peer's single-worker server for DIRECTORY/model.json.

python serve_xgboost.py mlflow|mlserver DIRECTORY PORT
"""

import json
import os
import sys
from pathlib import Path


def configure_mlflow(port):
    """Save the model in MLflow's format, and return the arguments that serve it on `port`."""
    import mlflow.xgboost
    import xgboost

    booster = xgboost.Booster(model_file="model.json")
    mlflow.xgboost.save_model(booster, "mlflow-model", pip_requirements=["xgboost"])
    return [
        *("models", "serve", "--model-uri", "mlflow-model", "--env-manager", "local"),
        *("--host", "127.0.0.1", "--port", port, "--workers", "1"),
    ]


def configure_mlserver(port):
    """Write MLServer's settings for `port`, and return the arguments that start it."""
    server_settings = {
        "host": "127.0.0.1",
        "http_port": int(port),
        "debug": False,
        # On one core, MLServer is fastest without worker processes and without a metrics server.
        "parallel_workers": 0,
        "metrics_endpoint": None,
    }
    model_settings = {
        "name": "fraud",
        "implementation": "mlserver_xgboost.XGBoostModel",
        "parameters": {"uri": "model.json"},
    }
    Path("settings.json").write_text(json.dumps(server_settings))
    Path("model-settings.json").write_text(json.dumps(model_settings))
    return ["start", "."]


def main(peer, directory, port):
    """Configure `peer` in `directory`, and execute its server on `port`."""
    bin_directory = Path(sys.executable).parent
    os.environ |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "OMP_NUM_THREADS": "1",
        "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}",
    }
    os.chdir(directory)
    arguments = {"mlflow": configure_mlflow, "mlserver": configure_mlserver}[peer](port)
    os.execv(bin_directory / peer, [peer, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
