"""What must hold for any bytes. Hypothesis checks it in the tests, and `make fuzz` with atheris."""

import asyncio
import contextlib
import json

from pdproxy.apis import APIS
from pdproxy.apis.answer import Editor
from pdproxy.apis.body import Body
from pdproxy.apis.continuation import NotProven, plain_text
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import EngineError
from pdproxy.apis.meter import UsageMeter
from pdproxy.apis.prompt import read_prompt, strip_billing_line
from pdproxy.apis.splice import Diverged, Splice, Transcript
from pdproxy.apis.stream import Stream
from pdproxy.apis.usage import Usage
from pdproxy.engines.private import ANSWER_FIELDS, without_private_fields
from pdproxy.upstream.connection import Connection
from pdproxy.upstream.exchange import Exchange, UpstreamError


def check_body(raw):
    """An object that Python's parser takes survives a round trip, and nothing done to a body can crash."""
    try:
        expected = json.loads(raw)
    except (ValueError, RecursionError):
        expected = None
    try:
        body = Body.parse(raw)
        _use(body)
    except Refusal:
        assert not isinstance(expected, dict)
        return None
    if expected is not None:
        assert json.dumps(json.loads(body.encode())) == json.dumps(expected)
    return body


def _use(body):
    transcript = Transcript()
    transcript.channels["text"] += b"so far"
    for api in APIS.values():
        read_prompt(api, strip_billing_line(api, without_private_fields(api, body)))
        api.limit(api.with_limit(body, 1))
        assert api.choices(body) * api.prompts(body) >= 1
        api.needs_prompt_pass(body)
        api.with_usage(body)
        api.continued(body, "so far")
    with contextlib.suppress(NotProven):
        plain_text(body, transcript)


def new_stream(api, hide_usage=False):
    editor, out = Editor(api, UsageMeter(api), ANSWER_FIELDS), []
    editor.meter.add_prefill(Usage(1000, 3, 1, 1))
    stream = Stream(editor, lambda events, last: out.append(events))
    stream.hide_usage = hide_usage
    return stream, out


def relayed(api, reads, **options):
    """What a client gets of these reads, and whether the stream ended well."""
    stream, out = new_stream(api, **options)
    try:
        for data in reads:
            stream.feed(data)
        stream.close()
    except EngineError:
        pass
    return b"".join(out), stream.ended


def check_stream(api, wire, cut):
    """Where the reads are cut changes nothing, and a second attempt on the same bytes cannot crash."""
    whole = relayed(api, [wire])
    assert relayed(api, [wire[:cut], wire[cut:]]) == whole
    assert relayed(api, wire.splitlines(keepends=True)) == whole
    stream, _ = new_stream(api)
    try:
        stream.feed(wire[:cut])
        if not stream.ended:
            stream.begin(Splice(api, stream.transcript))
            stream.feed(wire)
    except (EngineError, Diverged):
        pass
    with contextlib.suppress(EngineError):
        stream.editor.edit_whole(wire)
    return whole


class _Transport(asyncio.Transport):
    closed = False

    def writelines(self, parts):
        pass

    def abort(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def get_write_buffer_size(self):
        return 0


def check_response(reads):
    """Whatever an engine sends before it closes, the exchange ends, and only a clean one is reused.

    Needs a running loop.
    """
    idle, events, transport = [], [], _Transport()
    connection, exchange = Connection(idle.append, lambda _: None), Exchange(events.append)
    connection.connection_made(transport)
    connection.send(exchange, [])
    for data in reads:
        if data and not transport.closed:
            connection.data_received(data)
    connection.connection_lost(None)
    assert exchange.done
    assert exchange.error is None or (isinstance(exchange.error, UpstreamError) and not idle)
    return exchange.error is None, exchange.status, bytes(exchange.body) + b"".join(events)
