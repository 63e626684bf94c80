"""Telling a client that its request was refused, in the form that its API has at that point."""

from pdproxy.apis.errors import Refusal
from pdproxy.flow.context import RequestContext
from pdproxy.flow.writer import IDLE
from pdproxy.front.socket_writer import SocketWriter

_BODY_UNREAD = ("slow_client", "invalid_http", "body_too_large", "memory_full")


def send_refusal(context: RequestContext, writer: SocketWriter, refusal: Refusal) -> None:
    """A response with the refusal's status, or an error event if the stream's headers have gone out."""
    api = context.api
    writer.release()
    if writer.state is not IDLE:
        writer.write(api.error_event(refusal, context.events_sent), last=True)
        return
    if refusal.reason in _BODY_UNREAD:
        writer.keep_alive = False
    writer.reply(refusal.status, api.refusal_body(refusal), refusal.headers)
