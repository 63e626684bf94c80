"""The bytes that a client sends, as requests. It runs on httptools, and adds the limits which that lacks."""

import asyncio
from collections import deque
from collections.abc import Callable
from urllib.parse import unquote

import httptools
from multidict import CIMultiDict

from pdproxy.front.request import HttpRequest

MAX_HEADERS = 128
MAX_HEADER_BYTES = 32 * 1024
MAX_PIPELINED = 32
INVALID = (
    f"Invalid HTTP, or over {MAX_HEADERS} headers, or one of over {MAX_HEADER_BYTES} bytes, or over "
    f"{MAX_PIPELINED} pipelined requests."
)


class RequestParser:
    def __init__(self, transport: asyncio.Transport, on_taken: Callable[[], None]) -> None:
        """`on_taken` is called whenever some of a request's body is taken."""
        self.requests: deque[HttpRequest] = deque()
        """Those whose head has arrived, and that the connection has yet to take."""
        self.arriving: HttpRequest | None = None
        """The request whose body is on its way."""
        self.has_stopped = False
        """It has met something invalid, or has been stopped, and ignores all further bytes."""
        self._transport, self._on_taken = transport, on_taken
        self._address: str = (transport.get_extra_info("peername") or ("",))[0]
        self._http: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers = CIMultiDict[str]()
        self._unparsed_bytes = 0
        """About what httptools holds of an unfinished header."""

    def stop(self) -> None:
        self._http, self.has_stopped = None, True
        self.requests.clear()

    def feed(self, data: bytes | memoryview) -> None:
        """The requests that come before something invalid can still be served."""
        try:
            if self._unparsed_bytes > 2 * MAX_HEADER_BYTES:
                raise _Invalid
            self._unparsed_bytes += len(data)
            while (http := self._http) is not None:
                try:
                    return http.feed_data(data)
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._without_upgrade(http) + data[upgrade.args[0] :]
                    self._http = httptools.HttpRequestParser(self)
        except (httptools.HttpParserError, _Invalid):
            self._http, self.has_stopped = None, True
            if self.arriving is not None:
                self.arriving.is_broken = True
                self.arriving.wake()

    def _without_upgrade(self, http: httptools.HttpRequestParser) -> bytes:
        """The head that has just been read, as that of an ordinary request.

        httptools skips the body of a request that offers an upgrade, as Java's client does for HTTP/2.
        """
        method, url, headers = http.get_method().decode(), self._url.decode("latin-1"), self._headers
        if method == "CONNECT":
            raise _Invalid
        headers.popall("Proxy-Connection", None)
        headers["Connection"] = "keep-alive" if http.should_keep_alive() else "close"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._url, self._headers = b"", CIMultiDict()
        head = f"{method} {url} HTTP/{http.get_http_version()}\r\n{lines}\r\n"
        return head.encode(errors="surrogateescape")

    # httptools' callbacks

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._unparsed_bytes = 0
        self._headers.add(name.decode(), value.rstrip().decode("utf-8", "surrogateescape"))
        if len(self._headers) > MAX_HEADERS or len(name) + len(value) > MAX_HEADER_BYTES:
            raise _Invalid

    def on_headers_complete(self) -> None:
        http = self._http
        assert http is not None
        if len(self._url) > MAX_HEADER_BYTES or len(self.requests) >= MAX_PIPELINED:
            raise _Invalid
        if http.should_upgrade():
            return
        url, is_http_1_1 = httptools.parse_url(self._url), http.get_http_version() == "1.1"
        if not (path := url.path.decode()).startswith("/"):  # After a host's name, it could change the host.
            raise _Invalid
        self.arriving = request = HttpRequest(
            http.get_method().decode(),
            path if url.query is None else f"{path}?{url.query.decode()}",
            unquote(path),
            self._address,
            self._headers,
            is_http_1_1,
            is_http_1_1 and http.should_keep_alive(),
            self._transport,
            self._on_taken,
        )
        self.requests.append(request)
        self._url, self._headers = b"", CIMultiDict()  # Trailers come as headers, and must not join these.

    def on_body(self, data: bytes) -> None:
        self._unparsed_bytes = 0
        if self.arriving is not None:
            self.arriving.chunks.append(data)
            self.arriving.wake()

    def on_message_complete(self) -> None:
        if (request := self.arriving) is not None:
            self.arriving, self._unparsed_bytes, request.has_ended = None, 0, True
            self._headers.clear()
            request.wake()


class _Invalid(Exception):
    """What the client has sent is over a limit, or is not served."""
