"""A relay in front of a real engine that holds up a request, or breaks a stream at a chosen point."""

import contextlib
import http.client
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.real_engines.servers import Server


class Cutter(ThreadingHTTPServer):
    def __init__(self, engine: Server) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.engine_port = engine.ports["http"]
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_far_enough: Callable[[bytes], bool] | None = None
        """Given the events so far. When it is true, the stream is cut and this goes back to None."""
        self.passes_posts = threading.Event()
        """While it is clear, POSTs are held up on their way to the engine."""
        self.passes_posts.set()
        self.posted: list[bytes] = []


class _Relay(BaseHTTPRequestHandler):
    """Answers in HTTP/1.0, where closing the connection ends the body."""

    server: Cutter

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.command == "POST":
            self.server.posted.append(body)
            self.server.passes_posts.wait()
        engine = http.client.HTTPConnection("127.0.0.1", self.server.engine_port, timeout=120)
        with contextlib.closing(engine), contextlib.suppress(ConnectionError):
            engine.request(self.command, self.path, body, dict(self.headers))
            answer = engine.getresponse()
            content_type = answer.getheader("content-type", "")
            self.send_response(answer.status)
            self.send_header("content-type", content_type)
            self.end_headers()
            if content_type.startswith("text/event-stream"):
                self._relay_events(answer)
            else:
                self.wfile.write(answer.read())

    do_GET = do_POST

    def _relay_events(self, answer: http.client.HTTPResponse) -> None:
        sent = b""
        for line in answer:
            self.wfile.write(line)
            sent += line
            if line == b"\n" and self.server.is_far_enough and self.server.is_far_enough(sent):
                self.server.is_far_enough = None
                return

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def cutter_before(engine: Server) -> Iterator[Cutter]:
    with Cutter(engine) as cutter:
        threading.Thread(target=cutter.serve_forever, daemon=True).start()
        yield cutter
        cutter.shutdown()
