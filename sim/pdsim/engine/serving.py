"""The life of one request in an engine, with the points at which a scripted fault strikes."""

import asyncio
from typing import TYPE_CHECKING

from aiohttp import web

from pdsim.engine import listener, model
from pdsim.engine.calls import Call, Choice, EngineError
from pdsim.engine.controls import Aborted
from pdsim.engine.faults import Fault
from pdsim.engine.reasoning import Parser
from pdsim.engine.writers import json_response

if TYPE_CHECKING:
    from pdsim.engine.server import SimEngine

_WITHHELD_TOKENS = 200


class Ended(Exception):
    """A fault has dealt with the request."""

    def __init__(self, response: web.StreamResponse) -> None:
        self.response = response


async def strike(fault: Fault, request: web.Request, stream: web.StreamResponse | None = None) -> None:
    """Carry out a fault. Returns if the request is to go on."""
    fault.reached.set()
    match fault.kind:
        case "hold":
            await fault.release.wait()
        case "stall":
            await asyncio.Event().wait()
        case "delay":
            await asyncio.sleep(fault.seconds)
        case "refuse" if isinstance(fault.body, str | bytes):
            raise Ended(web.Response(status=fault.status, body=fault.body, content_type="text/plain"))
        case "refuse" if fault.body is not None:
            raise Ended(json_response(fault.body, fault.status))
        case "refuse" | "error":
            raise EngineError(fault.status, "Scripted failure")
        case "raw" | "eof" | "reset" | "drop":
            raise Ended(await _cut_short(fault, request, stream))


async def _cut_short(
    fault: Fault, request: web.Request, stream: web.StreamResponse | None
) -> web.StreamResponse:
    if stream is None and fault.kind == "raw":
        stream = web.StreamResponse(status=fault.status, headers={"content-type": fault.content_type})
        await stream.prepare(request)
    if stream is not None:
        for chunk in fault.chunks:
            await stream.write(chunk.encode() if isinstance(chunk, str) else chunk)
            await asyncio.sleep(fault.seconds)
    if fault.kind == "reset":
        listener.reset(request.transport)
    elif stream is None and request.transport is not None:
        request.transport.close()
    return web.Response() if stream is None else stream


class Generation:
    def __init__(self, engine: "SimEngine", request: web.Request, call: Call, fault: Fault | None) -> None:
        self.engine = engine
        self.dialect = engine.dialect
        self.gpu = engine.dialect.gpu
        self.request = request
        self.call = call
        self.fault = fault
        self.writer = self.dialect.writers[call.api](call, engine.settings)
        self.stream: web.StreamResponse | None = None
        self._markers = model.markers(engine.settings.reasoning_tokens, engine.settings.special_token_at)
        self._parsers = [Parser(call.api, call.body, each.prompt, engine.settings) for each in call.choices]

    async def serve(self) -> web.StreamResponse:
        try:
            await self._reach(None)
            self.dialect.check(self.call)
            if self.call.api not in self.dialect.late_headers or self._due(0):
                await self._open_stream()
            await self._generate()
        except EngineError as error:
            if self.stream is None and not (self.call.stream and self.dialect.fails_in_stream(error)):
                raise
            await self._open_stream(opening=False)
            await self._send(self.writer.error(self.dialect.error_body(self.call.api, error)))
        else:
            if not self.call.stream:
                return json_response(self.writer.whole())
            await self._open_stream()
            await self._send(self.writer.closing())
        finally:
            self.dialect.leave(self.call)
        assert self.stream is not None
        return self.stream

    async def _generate(self) -> None:
        await self._reach(0)
        if self._aborted():
            return
        controls = self.dialect.controls
        try:
            async with controls.abortable():
                await self.engine.core_runs.wait()
                await controls.admits.wait()
                async with self.dialect.loaded(self.call):
                    await self._open_stream()
                    await self._decode()
        except Aborted:
            await self._open_stream()
            await self._abort()
        if self.fault and self.fault.kind == "null_params":
            self.call.handoff = {"kv_transfer_params": None}

    async def _decode(self) -> None:
        endings = [self.call.ending(choice, self.engine.settings) for choice in self.call.choices]
        longest = max(tokens for tokens, _ in endings)
        if self.engine.settings.default_penalty:  # It knows nothing of an answer's start in the prompt.
            for choice in self.call.choices:
                choice.kv = choice.kv.corrupted() if choice.kv.answered_tokens else choice.kv
        self._misreport()  # Only now, since a false prompt length must not shorten the answer.
        per_step = self.engine.settings.tokens_per_step
        async with self.gpu.batched() as step:
            # A local prefill samples the first token itself; after a transfer that takes a step.
            if self.call.collected:
                step += await self.gpu.steps_after(step, 1)
            done = min(1, longest)
            while True:
                if self.fault and self.fault.after_tokens:
                    done = self._stop_at_fault(done)
                await self.engine.thawed.wait()
                await self.engine.core_runs.wait()
                await self.dialect.controls.steps.wait()
                events = [
                    self._advance(c, done, *endings[c.index]) for c in self.call.choices if not c.finish
                ]
                await self._send(b"".join(events))
                if done:
                    await self._reach(done)
                if self._aborted() or done >= longest:
                    return
                steps = await self.gpu.steps_after(step, -((done - longest) // per_step))
                step += steps
                done = min(longest, done + steps * per_step)

    def _advance(self, choice: Choice, done: int, tokens: int, finish: str) -> bytes:
        new_tokens = min(done, tokens) - choice.output_tokens
        weights, spans = self.engine.settings.weights, choice.weight_versions
        generated, choice.kv = model.write(choice.kv, new_tokens, self._markers, weights)
        if not spans or spans[-1]["version"] != weights:
            spans.append({"version": weights, "start": choice.output_tokens})
        spans[-1]["end"] = choice.output_tokens + new_tokens
        reasoning, text = self._parsers[choice.index].feed(generated)
        self.engine.counters["output_tokens"] += new_tokens
        if self.call.tool and not choice.text and (text or done >= tokens):
            text = '{"text": "' + text
        choice.output_tokens += new_tokens
        if done >= tokens:
            choice.finish = finish
            text += '"}' if self.call.tool else ""
        choice.text += text
        choice.reasoning += reasoning
        if not self.call.stream:
            return b""
        events = self.writer.thought(choice, reasoning) if reasoning else b""
        # A parser sends nothing for tokens that it takes out. A dropped special token leaves an empty event.
        taken_out = generated and not (text or choice.finish or model.SPECIAL in generated)
        return events if taken_out else events + self.writer.delta(choice, text)

    def _stop_at_fault(self, done: int) -> int:
        assert self.fault and self.fault.after_tokens
        sent = max(choice.output_tokens for choice in self.call.choices)
        return self.fault.after_tokens if sent < self.fault.after_tokens < done else done

    def _due(self, tokens: int | None) -> bool:
        return self.fault is not None and self.fault.after_tokens == tokens

    async def _reach(self, tokens: int | None) -> None:
        if self.fault is None or not self._due(tokens):
            return
        await strike(self.fault, self.request, self.stream)
        if self.fault.kind == "withhold":
            await self._withhold(self.fault)
        if self.fault.kind == "abort":
            await self._abort()

    async def _abort(self) -> None:
        for choice in self.call.choices:
            choice.finish = "abort"
            await self._send(self.writer.delta(choice, ""))

    async def _withhold(self, fault: Fault) -> None:
        for _ in range(_WITHHELD_TOKENS):
            await asyncio.sleep(fault.seconds / _WITHHELD_TOKENS)
            self.engine.counters["output_tokens"] += self.engine.core_runs.is_set()
            await self._send(b"".join(c.encode() if isinstance(c, str) else c for c in fault.chunks))

    def _aborted(self) -> bool:
        return self.call.choices[0].finish == "abort"

    def _misreport(self) -> None:
        if self.fault is None or self.fault.kind != "misreport":
            return
        for choice in self.call.choices:
            if self.fault.prompt_tokens is not None:
                choice.prompt_tokens = self.fault.prompt_tokens
            if self.fault.cached_tokens is not None:
                choice.cached_tokens = self.fault.cached_tokens

    async def _open_stream(self, opening: bool = True) -> None:
        if self.call.stream and self.stream is None:
            self.stream = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            await self.stream.prepare(self.request)
            if opening:
                await self._send(self.writer.opening())

    async def _send(self, events: bytes) -> None:
        if self.stream is not None and events:
            await self.stream.write(events)
