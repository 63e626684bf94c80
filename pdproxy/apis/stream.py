"""A client's event stream, fed by one engine attempt after another."""

import re
from collections.abc import Callable

import msgspec
from stringzilla import contains

from pdproxy.apis import sse
from pdproxy.apis.answer import SHAPE_ERRORS, Editor, malformed
from pdproxy.apis.events import END, FINISH, FRAME, TEXT, TOKENS, EngineError, Event, Json, raise_if_error
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.apis.splice import MAX_TRANSCRIPT_BYTES, Splice, Transcript
from pdproxy.apis.usage import count

_MAX_HELD_BYTES = 4 * 1024 * 1024
_BYTES_PER_TOKEN = 4
_END = Event(END)
_USAGE_KEY = b',"usage":{'
_DIGITS = b"0123456789"
_OUTPUT_COUNT = re.compile(rb'"completion_tokens":(\d{1,15})')
_read_string = msgspec.json.Decoder(str).decode


class _Template(msgspec.Struct, gc=False):
    """The bytes round an event's one piece of text, as the engine sends them and as the client gets them.

    An event that differs from a parsed one in that text alone needs no parsing.
    """

    head: bytes
    tail: bytes
    """Both include the text's quotes."""
    size_bytes: int
    """Of the two together."""
    edited_head: bytes | None
    edited_tail: bytes
    channel: bytearray | None
    """Where the transcript keeps that text."""
    after_usage_key: bytes | None
    """If events have a running usage for us alone: all that follows its key, without the digits."""


class Stream(msgspec.Struct, eq=False):
    """Tokens pass at once. Every other event is held until tokens or the end follow it.

    So a client sees nothing of an attempt that fails before its first token, and never a finish
    reason from an attempt that fails after it.
    """

    editor: Editor
    _emit: Callable[[bytes, bool], None]
    """Takes whole events, and whether they are the last."""
    position: int = 0
    """Events sent to the client."""
    ended: bool = False
    transcript: Transcript | None = msgspec.field(default_factory=Transcript)
    """None once it is too long to keep."""
    is_tainted: bool = False
    """What the client has may rest on wrong KV, so no attempt may go on from it."""
    hide_usage: bool = False
    """The engine was asked for a usage event that the client did not ask for."""
    hide_running_usage: bool = False
    """The same for a usage on every event."""
    _sent_bytes: int = 0
    _parsed: int = 0
    _frames: int = 0
    _count: int | bytes | None = None
    _count_base: int = 0

    # Of the current attempt
    prefill_pending: bool = False
    """While set, the stream stops at an event with usage. Clear it and feed nothing to go on."""
    backlog: list[bytes] | None = None
    """The events that wait for that."""
    _answered: bool = False
    """It has given a token or a finish reason."""
    _splice: Splice | None = None
    _splitter: sse.Splitter = msgspec.field(default_factory=sse.Splitter)
    _held: list[tuple[bytes, Event, Json]] = []
    _held_bytes: int = 0
    _template: _Template | None = None

    def __repr__(self) -> str:
        return f"<stream at event {self.position}>"  # The fields hold the answer.

    def begin(self, splice: Splice | None = None, *, prefill_pending: bool = False) -> None:
        """Start on an attempt, dropping what the last one left unsent."""
        self.prefill_pending, self._splice, self._answered = prefill_pending, splice, False
        self._splitter.pending.clear()
        self._held.clear()
        self.backlog, self._template, self._held_bytes = None, None, 0

    @property
    def generated(self) -> int | None:
        """The engine's own count of the tokens behind the output sent so far, hidden ones included."""
        counted = self._count
        if isinstance(counted, bytes):
            counted = int(found[1]) if (found := _OUTPUT_COUNT.search(counted)) else None
        return None if counted is None else self._count_base + counted

    def activity(self) -> int:
        """Grows with every event, sent or not, but not with keep-alive comments."""
        return self.position + self._parsed

    def output_estimate(self) -> int:
        """Tokens sent so far: one an event, or more for the long events of speculative decoding."""
        if self.transcript is not None:
            self._sent_bytes = self.transcript.size()
            if self._sent_bytes > MAX_TRANSCRIPT_BYTES:
                self.transcript = self._template = None
        return max(1, self.position - self._frames, self._sent_bytes // _BYTES_PER_TOKEN)

    def feed(self, data: bytes) -> None:
        """Raises EngineError or Diverged, after sending the tokens that came before the cause."""
        if self._template is not None and (plain := self._plain(data, self._template)):
            self._emit(plain, False)
            return
        events = self._splitter.feed(data)
        if self.backlog:
            events, self.backlog = self.backlog + events, None
        out: list[bytes] = []
        try:
            for number, event in enumerate(events):
                if self.ended:
                    break
                if self._template is not None and (plain := self._plain(event, self._template)):
                    out.append(plain)
                elif not self._read(event, out):
                    self._stop_at(events[number:], out)
                    break
        except SHAPE_ERRORS as error:
            raise malformed(error) from error
        finally:
            if out:
                self._emit(b"".join(out), self.ended)
            if self._splitter.pending:  # The next read starts inside an event.
                self._template = None

    def close(self) -> None:
        """The engine ended its response in good order. Without an end event, a finish reason will do."""
        if self._splitter.pending.strip() == sse.DONE.strip():
            self.feed(b"\n\n")
        if self.ended:
            return
        if self._splitter.pending.strip() or not any(event.kind is FINISH for _, event, _ in self._held):
            raise EngineError("the stream ended before the answer did")
        out: list[bytes] = []
        self.ended = True
        self._flush(out)
        self._emit(b"".join(out), True)

    def _plain(self, raw: bytes, template: _Template) -> bytes | None:
        usage = None
        if template.after_usage_key is not None:
            raw, _, usage = raw.rpartition(_USAGE_KEY)
            if usage.translate(None, _DIGITS) != template.after_usage_key:
                return None
        text = raw.removeprefix(template.head).removesuffix(template.tail)
        if len(text) != len(raw) - template.size_bytes:
            return None
        literal = b'"' + text + b'"'
        try:
            _read_string(literal)
        except ValueError:  # More differs than the text.
            return None
        self.position += 1
        self._count = usage
        if template.channel is not None:
            template.channel += text
        return raw if template.edited_head is None else template.edited_head + literal + template.edited_tail

    def _read(self, raw: bytes, out: list[bytes]) -> bool:
        """False if the event has to wait for prefill's answer."""
        fields, data = (b"", b"[DONE]") if raw == sse.DONE else sse.parse(raw)
        if data is None:
            return True
        generated, has_running_usage = None, False
        if data == b"[DONE]":
            payload, event, usage, changed = {}, _END, None, False
        else:
            payload = loads(data)
            if contains(data, b"error"):  # A search costs less than the check.
                raise_if_error(payload)
            if payload.get("type") == "ping":
                return True
            event = self.editor.api.read_event(payload)
            usage = self.editor.api.find_usage(payload)
            if usage is not None and payload.get("choices"):
                generated = count(usage, "completion_tokens")
                # Only the final usage has the cache's counts.
                if has_running_usage := self.hide_running_usage and not usage.get("prompt_tokens_details"):
                    if event.kind is not FRAME:
                        self.editor.check_prompt(self.editor.api.read_usage(usage))
                    usage = None
                    del payload["usage"]
            if usage is not None:
                if self.prefill_pending:
                    return False
                self.editor.meter.sent(self.position - self._frames)
            changed = self.editor.edit(payload, usage) or has_running_usage
        kind, self._template = event.kind, None
        self._parsed += 1
        if kind is FRAME:
            if usage is not None and self.hide_usage and not event.pieces:
                return True
        elif kind is not END:
            self._answered = True
        elif not self._answered and "response" not in payload:
            raise EngineError("the stream ended with no answer in it")
        if usage is not None and self.hide_usage:
            del payload["usage"]
            changed = True
        if self._splice is not None:
            trimmed = self._splice.trim(payload, event, self.position + len(self._held))
            if trimmed is None:
                return True
            event, changed = trimmed, bool(payload)
        edited = sse.frame(dumps(payload), fields) if changed else raw
        self._held.append((edited, event, payload))
        if kind is TOKENS:
            self._flush(out)
            self._count, self._count_base = generated, self.editor.meter.resumed_output
            if usage is None:
                self._template = _learn(raw, edited, event, self.transcript, has_running_usage)
        elif kind is END:
            self.ended = True
            self._flush(out)
        else:
            self._held_bytes += len(edited)
            if self._held_bytes > _MAX_HELD_BYTES:
                self._flush(out)
        return True

    def _stop_at(self, events: list[bytes], out: list[bytes]) -> None:
        self.backlog = events
        self._template = None
        if self.position:
            self._flush(out)  # The last tokens may ride on the finish event, and tokens never wait.

    def _flush(self, out: list[bytes]) -> None:
        transcript = None if self.ended else self.transcript
        for raw, event, payload in self._held:
            out.append(raw)
            if event.kind is not TOKENS:
                self._frames += 1
            if transcript is not None:
                transcript.add(event.pieces)
                self._stamp(transcript, event, payload)
        self.position += len(self._held)
        self._held.clear()
        self._held_bytes = 0

    def _stamp(self, transcript: Transcript, event: Event, payload: Json) -> None:
        """Keep the ids that a resumed attempt must reuse. Plain text brings no new one."""
        stamps, pieces = transcript.stamps, event.pieces
        if stamps and len(pieces) == 1 and pieces[0].channel == TEXT:
            return
        for slot, holder, key in self.editor.api.stamps(payload):
            if value := holder.get(key):
                stamps.setdefault(slot, value)


def _learn(
    raw: bytes, edited: bytes, event: Event, transcript: Transcript | None, has_running_usage: bool
) -> _Template | None:
    if len(event.pieces) != 1 or (piece := event.pieces[0]).holder is None:
        return None
    after_usage_key = None
    if has_running_usage:
        raw, _, usage = raw.rpartition(_USAGE_KEY)
        after_usage_key = usage.translate(None, _DIGITS)
    literal = dumps(piece.text)
    parts = raw.split(literal)
    edited_parts = parts if edited is raw else edited.split(literal)
    # Where the literal stands twice, or is not in a value's place, the text's position is in doubt.
    key = b'"%b":' % piece.key.encode()
    if len(parts) != 2 or len(edited_parts) != 2 or not parts[0].rstrip().endswith(key):
        return None
    (head, tail), (edited_head, edited_tail) = parts, edited_parts
    channel = transcript.channels[piece.channel] if transcript else None
    head, tail = head + b'"', b'"' + tail
    size_bytes = len(head) + len(tail)
    return _Template(
        head, tail, size_bytes, None if edited is raw else edited_head, edited_tail, channel, after_usage_key
    )
