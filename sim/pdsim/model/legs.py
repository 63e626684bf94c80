"""The ways in which a router can send a request to the engines: split, whole, or as a slice."""

from collections.abc import Callable

from pdsim.model.engine import Engine, Stream
from pdsim.model.flight import Flight
from pdsim.model.prefill import Prompt, Tiers

OnPrefilled = Callable[[int], None]
"""Called when the prefill endpoint answers, with the number of tokens that it found in a cache."""


def send_split(
    prefill: Engine, decode: Engine, stream: Stream, on_prefilled: OnPrefilled, source: Tiers | None = None
) -> None:
    """`source` is the peer from which the prefix is pulled, here and below."""
    if prefill.scenario.engine == "sglang":
        _send_concurrently(prefill, decode, stream, on_prefilled)
    else:
        _send_sequentially(prefill, decode, stream, on_prefilled, source)


def _send_sequentially(
    prefill: Engine, decode: Engine, stream: Stream, on_prefilled: OnPrefilled, source: Tiers | None
) -> None:
    """vLLM: decode hears of the request only when prefill has answered."""
    flight, after = stream.flight, prefill.clock.after
    tokens = flight.request.input_tokens

    def computed(cached: int) -> None:
        on_prefilled(cached)
        after(
            decode.server.tokenize(tokens), decode.reserve, flight, lambda: after(decode.fetch(stream), join)
        )

    def join() -> None:
        decode.server.join(decode, stream, has_first_token=False)

    after(prefill.server.tokenize(tokens), prefill.compute, Prompt(flight, tokens, computed, tokens, source))


def _send_concurrently(prefill: Engine, decode: Engine, stream: Stream, on_prefilled: OnPrefilled) -> None:
    """SGLang: prefill queues the prompt only once decode has set KV aside, and answers after the transfer."""
    flight, clock = stream.flight, prefill.clock
    tokens = flight.request.input_tokens
    tokenized_at = clock.now + prefill.server.tokenize(tokens)

    def reserved() -> None:
        clock.after(tokenized_at - clock.now, prefill.compute, Prompt(flight, tokens, computed, tokens))

    def computed(cached: int) -> None:
        clock.after(decode.fetch(stream), transferred, cached)

    def transferred(cached: int) -> None:
        on_prefilled(cached)
        decode.server.join(decode, stream, has_first_token=True)

    clock.after(decode.server.tokenize(tokens), decode.reserve, flight, reserved)


def send_whole(engine: Engine, stream: Stream, source: Tiers | None = None) -> None:
    """One endpoint computes the prompt and decodes the answer."""
    flight, after = stream.flight, engine.clock.after
    tokens = flight.request.input_tokens

    def join(cached: int) -> None:
        stream.cached = cached
        engine.server.join(engine, stream, has_first_token=True)

    prompt = Prompt(flight, tokens, lambda cached: after(0, join, cached), room_tokens=0, source=source)
    after(engine.server.tokenize(tokens), engine.reserve, flight, lambda: after(0, engine.compute, prompt))


def send_slice(
    prefill: Engine,
    flight: Flight,
    tokens: int,
    on_prefilled: OnPrefilled,
    source: Tiers | None = None,
    *,
    first: bool,
) -> None:
    """Compute the first `tokens` of a prompt, so that they are cached.

    Slices are cut from token ids, so the prompt is tokenized once, before the first. No KV is transferred.
    """
    tokenize_s = prefill.server.tokenize(flight.request.input_tokens) if first else 0.0
    prefill.clock.after(tokenize_s, prefill.compute, Prompt(flight, tokens, on_prefilled, tokens, source))
