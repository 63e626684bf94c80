"""Passes a request to the old router, and its answer back, with their headers and bytes as they are."""

import asyncio
from collections.abc import Iterable
from time import monotonic

import aiohttp
from yarl import URL

from pdproxy.apis.errors import Refusal
from pdproxy.flow.context import RequestContext
from pdproxy.flow.ending import Ending
from pdproxy.flow.record import CLIENT_CLOSED, OK, OLD_ROUTER, AttemptRecord
from pdproxy.front.parser import MAX_HEADER_BYTES
from pdproxy.front.request import HttpRequest
from pdproxy.front.socket_writer import SocketWriter
from pdproxy.migration.old_router import OldRouter
from pdproxy.migration.tap import Tap
from pdproxy.upstream.origin import IDLE_S

_OF_ONE_CONNECTION = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "expect",
    }
)
_CONNECT_TIMEOUT_S = 3.0


def open_session() -> aiohttp.ClientSession:
    """One that adds nothing to a request, and does not act on an answer."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        max_field_size=MAX_HEADER_BYTES,
    )


async def pass_on(
    router: OldRouter, context: RequestContext, request: HttpRequest, sent: bytes, writer: SocketWriter
) -> Ending:
    """`sent` is the body as it arrived. Nothing is retried, since that is the old router's job."""
    record = _begin(router, context)
    silence_s = context.deadlines.settings.request_timeout_s
    try:
        async with router.session.request(
            request.method,
            URL(router.url + request.target, encoded=True),
            headers=_end_to_end(request.headers.items()),
            data=sent or None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=silence_s),
        ) as answer:
            ending = await _relay(router, answer, context, record, writer)
    except (aiohttp.ClientError, TimeoutError):
        record.outcome = "old_router_failed"
        raise Refusal(502, record.outcome, "The router behind this proxy did not answer.") from None
    except asyncio.CancelledError:
        record.outcome = OK if writer.answered else CLIENT_CLOSED
        raise
    finally:
        record.ended_at = monotonic()
    record.outcome = ending.outcome
    return ending


def _begin(router: OldRouter, context: RequestContext) -> AttemptRecord:
    progress, model = context.progress, context.body.text("model") or ""
    progress.pool, progress.model = OLD_ROUTER, model if model in router.models else ""
    context.meter.start(context.body)
    if context.generates and context.body.fields:
        context.read_prompt()
    record = AttemptRecord("old_router", context.arrived_at, monotonic(), "old_router")
    progress.attempts.append(record)
    return record


async def _relay(
    router: OldRouter,
    answer: aiohttp.ClientResponse,
    context: RequestContext,
    record: AttemptRecord,
    writer: SocketWriter,
) -> Ending:
    status, tap = answer.status, Tap(context, record, is_stream=answer.content_type == "text/event-stream")
    is_readable = status == 200 and context.is_metered and "content-encoding" not in answer.headers
    writer.pass_head(status, answer.reason or "", _end_to_end(answer.headers.items()))
    try:
        while data := await answer.content.readany():
            writer.write(data)
            if is_readable:
                tap.feed(data)
            await writer.wait_for_client()
        writer.write(b"", last=True)
    except (aiohttp.ClientError, TimeoutError):
        writer.abort()
        tap.saw_error = True
    except asyncio.CancelledError:
        writer.abort()  # No error of ours may follow the old router's bytes.
        if tap.saw_end:
            writer.write(b"", last=True)
        raise
    finally:
        router.reports_hits = tap.close(trusts_hits=router.reports_hits)
    if tap.saw_error:
        return Ending(monotonic(), 502, "stream_broken")
    record.engine_status = status if status >= 400 else 0
    return Ending(monotonic(), status, "old_router_error" if status >= 400 else OK)


def _end_to_end(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in _OF_ONE_CONNECTION]
