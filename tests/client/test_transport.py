"""The Python client's serialization of values, and its TLS settings."""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pytest
from fastapi import FastAPI

from fedledger import Client
from fedledger_registry.errors import InvalidArgumentError, UnavailableError
from tests.support.certificates import make_certificates
from tests.support.serving import serve_in_thread


@pytest.fixture
def app():
    """A scoring route that stores the transactions of each request in `state.transactions`."""
    app = FastAPI()

    @app.post("/v1/score")
    def score(body: dict[str, Any]):
        app.state.transactions = body["transactions"]
        return {"model": "m", "version": 1, "digest": "", "threshold": 0.5, "results": []}

    return app


def test_numpy_pandas_and_decimal_scalars_are_sent_as_json_values(app):
    cases = [
        (np.int64(2**60 + 1), 2**60 + 1),
        (np.float32(0.1), 0.1),
        (np.float32("nan"), None),
        (np.True_, True),
        (np.str_("shop"), "shop"),
        (np.datetime64("2026-01-31T09:05:00", "ns"), "2026-01-31T09:05:00"),
        (np.datetime64("NaT", "ns"), None),
        (pd.Timestamp("2026-01-31 09:05Z"), "2026-01-31T09:05:00Z"),
        (pd.NaT, None),
        (pd.NA, None),
        (Decimal("1.234"), 1.234),
        (Decimal(4111111111111111111), 4111111111111111111),
    ]
    with serve_in_thread(app) as url, Client(url, "token") as client:
        client.scoring.score([{"value": value} for value, _ in cases])
        assert app.state.transactions == [{"value": expected} for _, expected in cases]
        with pytest.raises(InvalidArgumentError, match="ndarray"):
            client.scoring.score([{"value": np.zeros(2)}])


def test_client_reads_tls_settings_from_environment(app, tmp_path, monkeypatch):
    certificates = make_certificates(tmp_path)
    with serve_in_thread(app, certificates.get_server_config()) as url:
        with Client(url, "token") as client, pytest.raises(UnavailableError, match="certificate"):
            client.scoring.score([{}])
        monkeypatch.setenv("FEDLEDGER_CA", str(certificates.ca))
        monkeypatch.setenv("FEDLEDGER_CLIENT_CERTIFICATE", str(certificates.client_certificate))
        monkeypatch.setenv("FEDLEDGER_CLIENT_KEY", str(certificates.client_key))
        with Client(url, "token") as client:
            assert client.scoring.score([{}]).version == 1
