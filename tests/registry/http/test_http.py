import re
import socket

import httpx
import pytest
from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from fedledger_registry import errors
from fedledger_registry.http.app import create_app
from fedledger_registry.http.client import HttpClient
from fedledger_registry.http.problems import parse_problem
from fedledger_registry.http.settings import ClientConfig, ServerConfig
from tests.support.certificates import make_certificates
from tests.support.serving import Proxy, serve_in_thread

CARD_NUMBER = "4111111111111111"


def create_example_app():
    app = create_app("Example", max_body_bytes=1000, max_body_bytes_by_path={"/upload": 5000})

    @app.post("/echo")
    def echo(body: dict[str, bool]):
        return body

    @app.put("/upload")
    async def upload(request: Request):
        return Response(await request.body())

    @app.get("/fail/{error_name}")
    def fail(error_name: str):
        raise getattr(errors, error_name)("The cause.", "The remedy.")

    @app.get("/crash")
    def crash():
        raise RuntimeError("internal detail")

    @app.get("/moved")
    def redirect():
        return RedirectResponse("/openapi.json")

    return app


@pytest.fixture(scope="module")
def client():
    with serve_in_thread(create_example_app()) as url, HttpClient(url) as client:
        yield client


@pytest.mark.parametrize(
    "error_name",
    [name for name, value in vars(errors).items() if "status" in getattr(value, "__dict__", ())],
)
def test_client_raises_same_error_type_cause_and_remedy(client, error_name):
    with pytest.raises(errors.FedledgerError) as raised:
        client.request("GET", f"/fail/{error_name}")
    assert type(raised.value) is getattr(errors, error_name)
    assert (raised.value.cause, raised.value.remedy) == ("The cause.", "The remedy.")


@pytest.mark.parametrize(
    "body", [f'{{"flag": "{CARD_NUMBER}"}}', f'{{"flag": {CARD_NUMBER}', "[" * 9, b"\xff"]
)
def test_invalid_request_gets_problem_document_without_its_values(client, body):
    response = httpx.post(
        f"{client.url}/echo", content=body, headers={"content-type": "application/json"}
    )
    assert response.status_code in (400, 422)
    assert response.headers["content-type"] == "application/problem+json"
    assert CARD_NUMBER not in response.text


def test_unexpected_exception_reveals_no_details(client):
    response = httpx.get(f"{client.url}/crash")
    assert (response.status_code, response.json()["detail"]) == (500, "The service failed.")


def test_content_length_over_limit_is_rejected_before_body(client):
    with client.open_socket() as connection:
        connection.sendall(b"POST /echo HTTP/1.1\r\nhost: x\r\ncontent-length: 9999999999\r\n\r\n")
        assert b" 413 " in connection.recv(100)


def test_chunked_body_over_limit_is_rejected(client):
    response = httpx.put(f"{client.url}/upload", content=(b"x" * 1000 for _ in range(6)))
    assert response.status_code == 413
    assert "5,000 bytes" in response.json()["detail"]


def test_path_limit_overrides_default_and_response_size_is_limited(client):
    assert client.request("PUT", "/upload", b"x" * 5000, max_response_bytes=5000) == b"x" * 5000
    with pytest.raises(errors.TooLargeError, match="4,999"):
        client.request("PUT", "/upload", b"x" * 5000, max_response_bytes=4999)
    assert client.request_json("POST", "/echo", {"a": True}) == {"a": True}


def test_redirect_is_not_followed(client):
    with pytest.raises(errors.FedledgerError, match="307"):
        client.request("GET", "/moved")


def test_gateway_502_raises_unavailable_error():
    assert type(parse_problem(b"<html>Bad Gateway</html>", 502)) is errors.UnavailableError


def test_docs_page_loads_only_local_assets(client):
    page = client.request("GET", "/docs").decode()
    assert "//" not in page
    assets = re.findall(r'(?:src|href)="(.*?)"', page)
    assert len(assets) == 3 and all(client.request("GET", asset) for asset in assets)


def test_environment_cannot_enable_telemetry(monkeypatch):
    from fastapi.telemetry import _asgi

    monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "true")
    monkeypatch.setattr(_asgi, "_unconfigured", lambda provider: False)
    app = create_example_app()
    assert not app._native_telemetry.enabled()
    assert not app._telemetry["auto_configure"]


def test_connection_error_names_service_without_password():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        client = HttpClient(f"http://user:secret@127.0.0.1:{bound.getsockname()[1]}", name="hub")
        with pytest.raises(errors.UnavailableError, match=r"The hub at http://127\.0") as raised:
            client.request("GET")
    assert "secret" not in str(raised.value)


def test_credentials_require_tls_beyond_loopback():
    with pytest.raises(errors.InvalidInputError, match="without TLS"):
        ServerConfig(host="0.0.0.0")
    with pytest.raises(errors.InvalidInputError, match="in the clear"):
        HttpClient("http://hub.invalid", token="secret")
    with pytest.raises(errors.InvalidInputError, match="in the clear"):
        HttpClient("http://user:secret@hub.invalid")


@pytest.mark.parametrize("url", ["", "hub:8000", "ftp://hub", "http://", "http://hub:port"])
def test_malformed_url_is_rejected(url):
    with pytest.raises(errors.InvalidInputError, match="not of the form"):
        HttpClient(url)


def test_loopback_ignores_environment_proxy_but_uses_configured_proxy(client, monkeypatch):
    with Proxy() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert HttpClient(client.url).request_json("POST", "/echo", {}) == {}
        assert not proxy.first_requests
        assert (
            HttpClient(client.url, ClientConfig(proxy=proxy.url)).request_json("POST", "/echo", {})
            == {}
        )
        assert proxy.first_requests[0].startswith(f"POST {client.url}/echo".encode())


def test_mutual_tls_is_verified_through_proxy(tmp_path):
    trusted = make_certificates(tmp_path / "trusted")
    untrusted = make_certificates(tmp_path / "untrusted")
    with (
        serve_in_thread(create_example_app(), trusted.get_server_config()) as url,
        Proxy() as proxy,
    ):
        with HttpClient(
            url, trusted.get_client_config(proxy.url.replace("//", "//a:b@"))
        ) as client:
            assert client.request_json("POST", "/echo", {}) == {}
        assert (
            proxy.first_requests[0].startswith(b"CONNECT")
            and b"Basic YTpi" in proxy.first_requests[0]
        )
        for config in (
            ClientConfig(trusted.ca),
            ClientConfig(trusted.ca, untrusted.client_certificate, untrusted.client_key),
            ClientConfig(untrusted.ca, trusted.client_certificate, trusted.client_key),
            ClientConfig(None, trusted.client_certificate, trusted.client_key),
        ):
            with pytest.raises(errors.UnavailableError):
                HttpClient(url, config).request_json("POST", "/echo", {})


def test_certificate_for_another_host_is_rejected(tmp_path):
    tls = make_certificates(tmp_path, ["elsewhere.test"])
    with serve_in_thread(create_example_app(), tls.get_server_config()) as url:
        client = HttpClient(url, tls.get_client_config())
        for attempt in (client.open_socket, lambda: client.request("GET", "/docs")):
            with pytest.raises(errors.UnavailableError, match="mismatch"):
                attempt()


def test_key_that_does_not_match_certificate_is_named(tmp_path):
    tls = make_certificates(tmp_path)
    with pytest.raises(errors.InvalidInputError, match=r"client\.key"):
        ServerConfig(certificate=tls.server_certificate, key=tls.client_key).create_ssl_context()
