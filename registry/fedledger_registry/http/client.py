"""The HTTP client with which every component calls another."""

import http.client
import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, BinaryIO, Self
from urllib.parse import unquote, urlencode

import urllib3
from urllib3.util import Url

from fedledger_registry.errors import InvalidInputError, TooLargeError, UnavailableError
from fedledger_registry.http.problems import parse_problem
from fedledger_registry.http.settings import ClientConfig, is_loopback

CONNECT_TIMEOUT_SECONDS = 10.0
MAX_RESPONSE_BYTES = 512 << 20


class HttpClient:
    """A thread-safe pool of connections to one service. It neither retries nor follows redirects.

    Attributes:
        name: The service's name in error messages.
        url: The base URL, without credentials or a trailing slash.
        path: The path of the base URL.
    """

    def __init__(
        self,
        url: str,
        client_config: ClientConfig | None = None,
        *,
        name: str = "service",
        token: str | None = None,
        timeout: float = 60.0,
    ) -> None:
        """Create a client without connecting.

        Args:
            url: The base URL. Credentials in it are sent by basic authentication.
            client_config: The TLS and proxy settings.
            name: The service's name in error messages.
            token: A bearer token for every request.
            timeout: The default read timeout in seconds.

        Raises:
            InvalidInputError: `url` is malformed, or credentials would be sent unencrypted.
        """
        self.name = name
        self._url = _parse_url(url, f"The {name}'s address", ("http", "https"))
        self.url = self._url._replace(auth=None).url.rstrip("/")
        self.path = (self._url.path or "").rstrip("/")
        self._config = client_config or ClientConfig()
        self._timeout = timeout
        self._headers: dict[str, str] = {}
        self._last_date: tuple[str, float, float] | None = None
        """The last `Date` header, with the monotonic times of its request and its response."""
        self._host = (self._url.host or "").strip("[]")
        self._uses_tls = self._url.scheme == "https"
        self._ssl_context = self._config.create_ssl_context() if self._uses_tls else None
        if self._url.auth:
            self.require_secure_transport()
            self._headers = urllib3.make_headers(basic_auth=unquote(self._url.auth))
        if token is not None:
            self.set_token(token)

    def require_secure_transport(self) -> None:
        """Raise `InvalidInputError` unless the URL uses TLS or a loopback address."""
        if not self._uses_tls and not is_loopback(self._host):
            raise InvalidInputError(
                f"Credentials would reach the {self.name} at {self.url} in the clear.",
                "Use an https address.",
            )

    def set_token(self, token: str) -> None:
        """Send `token` as the bearer token from now on."""
        self.require_secure_transport()
        if not (token.isascii() and token.isprintable()):
            raise InvalidInputError("The token must consist of printable ASCII characters.")
        self._headers = {"authorization": f"Bearer {token}"}

    def request(
        self,
        method: str,
        path: str = "",
        body: bytes | BinaryIO | None = None,
        *,
        content_type: str = "application/json",
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_response_bytes: int = MAX_RESPONSE_BYTES,
        accept_error: Callable[[int, bytes], bool] | None = None,
    ) -> bytes:
        """Send a request, and return the body of its successful response.

        Args:
            method: The HTTP method.
            path: The path, relative to the base URL.
            body: The request body.
            content_type: The media type of `body`.
            query: The query parameters. Those whose value is None are omitted.
            headers: Further request headers.
            timeout: A read timeout in seconds that overrides the client's.
            max_response_bytes: The limit on the response body.
            accept_error: Given an error response's status and body, whether to return that body.

        Raises:
            UnavailableError: The connection failed or timed out.
            TooLargeError: The response exceeds `max_response_bytes`.
            FedledgerError: The error that the service reported.
        """
        target = (self.path + path) or "/"
        if query:
            parameters = {key: value for key, value in query.items() if value is not None}
            target += "?" + urlencode(parameters, doseq=True)
        headers = {**self._headers, **(headers or {})}
        if body is not None:
            headers["content-type"] = content_type
        request_time = time.monotonic()
        with self._convert_connection_errors():
            response = self._pool.urlopen(
                method,
                self._origin + target,
                body,
                headers,
                retries=False,
                redirect=False,
                assert_same_host=False,
                timeout=urllib3.Timeout(
                    connect=CONNECT_TIMEOUT_SECONDS, read=timeout or self._timeout
                ),
                preload_content=False,
                decode_content=False,
            )
            if date := response.headers.get("date"):
                self._last_date = date, request_time, time.monotonic()
            content = response.read(max_response_bytes + 1)
            if len(content) > max_response_bytes:
                response.close()
                raise TooLargeError(
                    f"The {self.name}'s response is over {max_response_bytes:,} bytes."
                )
            # A sized read does not detect a truncated response, but the next read does.
            response.read(1)
        if response.status >= 300 and not (accept_error and accept_error(response.status, content)):
            raise parse_problem(content, response.status)
        return content

    def request_json(
        self, method: str, path: str = "", document: object = None, **options: Any
    ) -> Any:
        """Send `document` as JSON, and return the parsed response, or None if it is empty.

        The other arguments and the errors are those of `request`.
        """
        body = None if document is None else json.dumps(document).encode()
        content = self.request(method, path, body, **options)
        try:
            return json.loads(content) if content else None
        except (ValueError, RecursionError) as error:
            raise UnavailableError(
                f"The {self.name} at {self.url} did not respond with JSON.", "Check the address."
            ) from error

    def get_clock_offset(self) -> float | None:
        """Return the seconds by which the local clock is now ahead of the service's.

        It is the offset closest to zero that agrees with the last response's `Date` header, or
        None if no response has had a valid one. No request is sent.
        """
        if not self._last_date:
            return None
        date, request_time, response_time = self._last_date
        try:
            remote_time = parsedate_to_datetime(date).timestamp()
        except ValueError, OverflowError:
            return None
        offset = time.time() - time.monotonic() - remote_time
        return min(max(0.0, offset + request_time), offset + response_time)

    def open_socket(self, timeout: float = CONNECT_TIMEOUT_SECONDS) -> socket.socket:
        """Open an unpooled connection through the proxy and TLS, for example for a WebSocket."""
        port = self._url.port or (443 if self._uses_tls else 80)
        if self._proxy:
            proxy = (self._proxy.host or "").strip("[]")
            connection = http.client.HTTPConnection(proxy, self._proxy.port or 80, timeout)
            connection.set_tunnel(self._host, port, self._proxy_headers)
        else:
            connection = http.client.HTTPConnection(self._host, port, timeout)
        with self._convert_connection_errors():
            connection.connect()
            tcp_socket: socket.socket = connection.sock
            return (
                self._ssl_context.wrap_socket(tcp_socket, server_hostname=self._host)
                if self._ssl_context
                else tcp_socket
            )

    def close(self) -> None:
        """Close the pooled connections. A later request opens new ones."""
        if pool := self.__dict__.pop("_pool", None):
            pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _proxy(self) -> Url | None:
        proxy = self._config.proxy
        if proxy is None and not is_loopback(self._host):
            from urllib.request import getproxies, proxy_bypass

            proxy = None if proxy_bypass(self._host) else getproxies().get(self._url.scheme or "")
        return _parse_url(proxy, "The proxy's address", ("http",)) if proxy else None

    @cached_property
    def _proxy_headers(self) -> dict[str, str]:
        credentials = self._proxy and self._proxy.auth
        return urllib3.make_headers(proxy_basic_auth=unquote(credentials)) if credentials else {}

    @cached_property
    def _origin(self) -> str:
        """The prefix of the request target. A proxy that does not tunnel needs an absolute URL."""
        return f"http://{self._url.netloc}" if self._proxy and not self._uses_tls else ""

    @cached_property
    def _pool(self) -> urllib3.HTTPConnectionPool:
        options: dict[str, Any] = {"maxsize": 8, "blocksize": 1 << 20} | (
            {"ssl_context": self._ssl_context} if self._ssl_context else {}
        )
        if self._proxy is None:
            return urllib3.PoolManager(**options).connection_from_url(self.url)
        proxy = self._proxy._replace(auth=None).url
        manager = urllib3.ProxyManager(proxy, proxy_headers=self._proxy_headers, **options)
        return manager.connection_from_url(self.url)

    @contextmanager
    def _convert_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError) as error:
            reason = error.__cause__ or error
            raise UnavailableError(
                f"The {self.name} at {self.url} cannot be reached ({reason}).",
                "Check that it runs, and the address, TLS and proxy settings.",
            ) from error


def _parse_url(address: str, subject: str, schemes: tuple[str, ...]) -> Url:
    try:
        url = urllib3.util.parse_url(address)
    except ValueError:
        url = Url()
    if url.scheme not in schemes or not url.host or url.query or url.fragment:
        # The address is not shown, since it may contain a password.
        forms = " or ".join(f"{scheme}://host:port" for scheme in schemes)
        raise InvalidInputError(f"{subject} is not of the form {forms}.")
    return url
