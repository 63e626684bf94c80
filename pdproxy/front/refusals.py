"""Telling a client that its request was refused, in a form that the client acts on.

The form depends on the API, and on whether a stream's headers have gone out. `make test-agents` checks
the forms with the real programs.
"""

from pdproxy.apis.errors import CONTEXT_LENGTH_EXCEEDED, Refusal
from pdproxy.apis.rawjson import dumps
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import REASON_HEADER
from pdproxy.flow.redact import refusal_for_client
from pdproxy.flow.writer import IDLE
from pdproxy.front import deferred
from pdproxy.front.socket_writer import SocketWriter


def send_refusal(context: RequestContext, writer: SocketWriter, refusal: Refusal) -> None:
    """A response with the refusal's status, or an error event if the stream's headers have gone out."""
    api = context.api
    writer.release()
    if refusal.reason == "engine_refused":
        refusal = refusal_for_client(refusal, context.body)
    headers = refusal.headers | ({REASON_HEADER: refusal.reason} if context.from_region else {})
    if writer.state is IDLE:
        writer.reply(refusal.status, api.refusal_body(refusal), headers)
    elif context.from_region:  # By its status, that region decides whether to try another.
        writer.write(deferred.wrap_event(refusal.status, headers, api.error_body(refusal)), last=True)
    else:
        if context.client.headers.get("user-agent", "").startswith("opencode/") and api.name != "responses":
            refusal = _for_opencode(refusal)
        writer.write(api.error_event(refusal, context.progress.events_sent), last=True)


def _for_opencode(refusal: Refusal) -> Refusal:
    """Inside a stream, OpenCode 1.19 acts on an error's code only if it finds it as JSON in the message."""
    if refusal.overflow:
        code = CONTEXT_LENGTH_EXCEEDED
    elif refusal.is_overload:
        code = "server_is_overloaded"
    else:
        return refusal
    message = dumps({"type": "error", "error": {"code": code, "message": refusal.message}}).decode()
    return Refusal(refusal.status, code if refusal.overflow else refusal.reason, message)
