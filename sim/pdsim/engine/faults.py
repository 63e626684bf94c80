"""Scripted faults: what goes wrong, on which requests, and how far into the answer."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

KINDS = {
    "refuse": "answer with `status` and `body`, or the engine's own error shape",
    "raw": "answer with `status`, `content_type` and `chunks`, one write each, `seconds` apart",
    "drop": "close the connection with the request unread, as when keep-alive runs out",
    "reset": "write `chunks`, then reset the connection",
    "eof": "write `chunks`, then end the body properly, with no finish",
    "stall": "send nothing more",
    "hold": "wait until `release` is set, then go on",
    "delay": "wait `seconds`, then go on",
    "withhold": "generate for `seconds` but send only `chunks`, as when a parser holds back a tool call",
    "error": "fail with `status`; in an open stream that is an error event",
    "abort": "finish with the reason `abort`",
    "null_params": "answer a vLLM prefill leg with null `kv_transfer_params`",
    "misreport": "report `prompt_tokens` and `cached_tokens` instead of the true counts",
}

SICKNESSES: dict[str, dict[str, Any] | None] = {
    # Each lasts until the engine is healed, and /health answers 200 throughout.
    "errors": {"kind": "refuse", "status": 500},
    "busy": {"kind": "refuse", "status": 503},
    "not_found": {"kind": "refuse", "status": 404},
    "bad_request": {"kind": "refuse", "status": 400},
    "empty": {"kind": "refuse", "status": 200, "body": {}},
    "garbage": {"kind": "refuse", "status": 200, "body": "<html>It works</html>"},
    "resets": {"kind": "reset"},
    # The HTTP server runs but the engine's core does not, so requests wait. A sleeping vLLM says so.
    "stopped": None,
    "asleep": None,
}


@dataclass
class Fault:
    kind: str
    # None strikes before the headers, 0 after them but before any KV is loaded, k after k tokens.
    after_tokens: int | None = None
    # None means every generation route.
    path: str | None = None
    streams_only: bool = False
    # Strikes only requests whose body contains this text.
    containing: str = field(default="", kw_only=True)
    status: int = 500
    body: Any = None
    content_type: str = "text/event-stream"
    chunks: Sequence[bytes | str] = ()
    seconds: float = 0.0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    release: asyncio.Event = field(default_factory=asyncio.Event)
    # Set once a request has come to the fault.
    reached: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"unknown fault {self.kind!r}; choose from {', '.join(KINDS)}")
        if self.kind in ("refuse", "raw", "drop") and self.after_tokens is not None:
            raise ValueError(f"a {self.kind} fault comes before the headers, so it takes no after_tokens")
        if self.kind == "abort" and self.after_tokens is None:
            self.after_tokens = 0


class Script:
    """Faults waiting for requests. A request takes the first that matches it."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Fault, int | None]] = []

    def add(self, fault: Fault, times: int | None) -> None:
        if times is not None and times < 1:
            raise ValueError("times must be at least 1, or null for no end")
        self._waiting.append((fault, times))

    def clear(self) -> None:
        self._waiting.clear()

    def take(self, path: str, generates: bool, streams: bool = False, raw: bytes = b"") -> Fault | None:
        for position, (fault, times) in enumerate(self._waiting):
            if (fault.streams_only and not streams) or fault.containing.encode() not in raw:
                continue
            if fault.path == path or (fault.path is None and generates):
                if times == 1:
                    del self._waiting[position]
                elif times is not None:
                    self._waiting[position] = (fault, times - 1)
                return fault
        return None
