"""Joining a second attempt's stream to what a client already has, so that it sees one answer."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import partial

from msgspec import Struct, field

from pdproxy.apis.base import Api
from pdproxy.apis.body import Body
from pdproxy.apis.events import OPENING, TEXT, Event, Json, Kind, Piece
from pdproxy.apis.rawjson import dumps, loads

MAX_TRANSCRIPT_BYTES = 4 * 1024 * 1024

_NEW_IN_EACH_RUN = ("id", "signature")
"""Values that an engine makes up at random: a tool call's id, a thinking block's signature."""
_REASONING = ("reasoning", "reasoning_content")


class Diverged(Exception):
    """The second attempt did not repeat what the client already has."""


class Transcript(Struct, eq=False, gc=False):
    """All that a client has been sent, by channel.

    The text is kept as it stands between a JSON string's quotes, so that adding a token needs no decoding.
    """

    channels: defaultdict[Hashable, bytearray] = field(default_factory=partial(defaultdict, bytearray))
    stamps: dict[Hashable, object] = {}

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self.channels[piece.channel] += dumps(piece.text)[1:-1]

    def size(self) -> int:
        """The bytes of output. The opening events do not count."""
        return sum(map(len, self.channels.values())) - len(self.channels.get(OPENING, b""))

    def read(self) -> dict[Hashable, str]:
        return {channel: loads(b'"%b"' % bytes(text)) for channel, text in self.channels.items() if text}


def is_repeatable(body: Body, transcript: Transcript) -> bool:
    """Whether a second run of the request is likely to repeat what the client already has."""
    greedy = body.get("temperature") == 0 or body.get("top_k") == 1
    return greedy or body.raw("seed") is not None or transcript.read().keys() <= {OPENING}


class Splice:
    """Removes what the client already has from a resumed attempt's events, if it is the same.

    For a *replay*, the engine runs the original request again and must repeat everything. For a
    *continuation*, it is sent `body`, whose prompt ends with `lead`, the start of the text. It must repeat
    only the rest.
    """

    def __init__(self, api: Api, transcript: Transcript, lead: str = "", body: Body | None = None) -> None:
        self.body = body
        self._api = api
        self._lead = lead
        self._stamps = transcript.stamps
        sent = transcript.read()
        sent[TEXT] = sent.get(TEXT, "")[len(lead) :]
        self._unrepeated = {channel: (text, 0) for channel, text in sent.items() if text}
        """For each channel that the engine has yet to repeat in full: its text, and how far it has come."""

    def trim(self, payload: Json, event: Event, position: int) -> Event | None:
        """Cut from an event what the client has already. None if that is all of it. Raises Diverged."""
        fresh = [rest for piece in event.pieces if (rest := self._unsent(piece))]
        if fresh or event.kind is Kind.END:
            if self._unrepeated:
                raise Diverged
        elif event.pieces or self._unrepeated:
            return None
        for slot, holder, key in self._api.stamps(payload):
            if holder.get(key) and slot in self._stamps:
                holder[key] = self._stamps[slot]
        self._api.mend(payload, position)
        return Event(event.kind, fresh)

    def _unsent(self, piece: Piece) -> Piece | None:
        channel = piece.channel
        if self._lead and channel in _REASONING:  # The engine's parser has lost its place in the answer.
            raise Diverged
        if channel not in self._unrepeated:
            return piece
        sent, at = self._unrepeated.pop(channel)
        if isinstance(channel, tuple) and channel[-1] in _NEW_IN_EACH_RUN:
            return _cut(piece, len(piece.text))
        overlap = sent[at : at + len(piece.text)]
        if not piece.text.startswith(overlap):
            raise Diverged
        if at + len(overlap) < len(sent):
            self._unrepeated[channel] = sent, at + len(overlap)
        return _cut(piece, len(overlap))


def _cut(piece: Piece, length: int) -> Piece | None:
    rest = piece.text[length:]
    if piece.holder is not None and length:
        if rest or piece.channel == TEXT:
            piece.holder[piece.key] = rest
        else:
            del piece.holder[piece.key]
    return Piece(piece.channel, rest, piece.holder, piece.key) if rest else None
