"""What stays the same over all the attempts at one request."""

from dataclasses import dataclass

from pdproxy.apis.answer import Editor
from pdproxy.apis.body import Body
from pdproxy.apis.splice import Splice
from pdproxy.apis.stream import Stream
from pdproxy.flow.call import Call, Sink
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.settings import FlowSettings
from pdproxy.routing.router import Job


@dataclass(slots=True)
class Errand:
    call: Call
    sink: Sink
    dispatcher: Dispatcher
    settings: FlowSettings
    job: Job
    body: Body
    """What the engines get, before the handshake's edits."""
    editor: Editor
    stream: Stream
    splice: Splice | None = None
    """Set while the stream is being resumed."""
