"""Joining a second attempt's stream to what a client already has, so that it sees one answer."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from pdproxy.apis.base import Api
from pdproxy.apis.body import Body
from pdproxy.apis.events import OPENING, TEXT, Event, Json, Kind, Piece
from pdproxy.apis.rawjson import dumps, loads

MAX_TRANSCRIPT_BYTES = 4 * 1024 * 1024

# With any of these set, what an engine generates next depends on more than the text so far.
_NOT_CONTINUABLE = (
    *("response_format", "structured_outputs", "output_format", "json_schema", "regex", "ebnf", "grammar"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag", "bad_words"),
    *("frequency_penalty", "presence_penalty", "min_tokens", "echo", "suffix", "return_token_ids"),
    "truncate_prompt_tokens",
)
_FREE_TOOL_CHOICES = (None, "auto", "none")


class Diverged(Exception):
    """The second attempt did not repeat what the client already has."""


class Transcript:
    """All that a client has been sent, by channel, as the inside of a JSON string."""

    __slots__ = ("channels", "stamps")

    def __init__(self) -> None:
        self.channels: defaultdict[Hashable, bytearray] = defaultdict(bytearray)
        self.stamps: dict[Hashable, object] = {}

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self.channels[piece.channel] += dumps(piece.text)[1:-1]

    def size(self) -> int:
        """The bytes of output, which the opening events are not."""
        return sum(map(len, self.channels.values())) - len(self.channels.get(OPENING, b""))

    def read(self) -> dict[Hashable, str]:
        return {channel: loads(b'"%b"' % bytes(text)) for channel, text in self.channels.items() if text}


class Splice:
    """The plan for a resumed attempt: the request to send, and what to skip of its answer.

    A *continuation* gives the engine the text so far as part of the prompt. A *replay* sends the original
    request again, and checks that the engine repeats itself; that is exact for tool calls, reasoning and
    constrained output too, but only a deterministic request is likely to pass.
    """

    def __init__(self, api: Api, original: Body, body: Body, transcript: Transcript, lead: str) -> None:
        self.api = api
        self.original = original
        self.body = body
        self.lead = lead
        """The text that a continuation starts after. Empty for a replay."""
        self._stamps = transcript.stamps
        sent = transcript.read()
        sent[TEXT] = sent.get(TEXT, "")[len(lead) :]
        self._owed = {channel: (text, 0) for channel, text in sent.items() if text}

    @classmethod
    def continuation(
        cls, api: Api, body: Body, transcript: Transcript, *, trimmed: bool = False
    ) -> "Splice | None":
        """`trimmed` is for a chat template that drops the whitespace at the end of a message."""
        if transcript.channels.keys() - {TEXT, OPENING} or not _is_free_text(body):
            return None
        text = transcript.read().get(TEXT, "")
        lead = text.rstrip() if trimmed else text
        continued = api.continued(body, lead) if lead else body
        return None if continued is None else cls(api, body, continued, transcript, lead)

    @classmethod
    def replay(cls, api: Api, body: Body, transcript: Transcript) -> "Splice | None":
        greedy = body.get("temperature") == 0 or body.get("top_k") == 1
        only_opened = transcript.read().keys() <= {OPENING}
        if greedy or body.raw("seed") or only_opened:
            return cls(api, body, body, transcript, "")
        return None

    def trim(self, payload: Json, event: Event, position: int) -> Event | None:
        """Cut from an event what the client has already. None if that is all of it."""
        fresh = [rest for piece in event.pieces if (rest := self._unsent(piece))]
        if fresh or event.kind is Kind.END:
            self._forgive_whitespace()
            if self._owed:
                raise Diverged
        elif event.pieces or self._owed:
            return None
        for slot, holder, key in self.api.stamps(payload):
            if holder.get(key) and slot in self._stamps:
                holder[key] = self._stamps[slot]
        self.api.mend(payload, position, self.lead, self.original)
        return Event(event.kind, fresh)

    def _unsent(self, piece: Piece) -> Piece | None:
        if piece.channel not in self._owed:
            return piece
        if isinstance(piece.channel, tuple) and piece.channel[-1] == "id":
            del self._owed[piece.channel]  # A tool call's id is new in every run.
            return _cut(piece, len(piece.text))
        sent, at = self._owed[piece.channel]
        overlap = sent[at : at + len(piece.text)]
        if not piece.text.startswith(overlap):
            self._forgive_whitespace()
            if piece.channel in self._owed:
                raise Diverged
            return _cut(piece, len(piece.text) - len(piece.text.lstrip()))
        if at + len(overlap) < len(sent):
            self._owed[piece.channel] = sent, at + len(overlap)
        else:
            del self._owed[piece.channel]
        return _cut(piece, len(overlap))

    def _forgive_whitespace(self) -> None:
        """A sampled continuation need not choose the same whitespace again; what the client has stands."""
        if self.lead:
            self._owed.pop(TEXT, None)


def _cut(piece: Piece, length: int) -> Piece | None:
    rest = piece.text[length:]
    if piece.holder is not None and length:
        if rest or piece.channel == TEXT:
            piece.holder[piece.key] = rest
        else:
            del piece.holder[piece.key]
    return Piece(piece.channel, rest, piece.holder, piece.key) if rest else None


def _is_free_text(body: Body) -> bool:
    choice = body.child("tool_choice").get("type") or body.get("tool_choice")
    formats = (body.child(field).child("format").get("type") for field in ("text", "output_config"))
    return (
        choice in _FREE_TOOL_CHOICES
        and all(kind in (None, "text") for kind in formats)
        and body.get("truncation") != "auto"
        and all(
            body.raw(field) is None or body.get(field) in (0, [], {"type": "text"})
            for field in _NOT_CONTINUABLE
        )
    )
