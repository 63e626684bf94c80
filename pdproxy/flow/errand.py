"""What stays the same over all the attempts at one request."""

from msgspec import Struct

from pdproxy.apis.answer import Editor
from pdproxy.apis.body import Body
from pdproxy.apis.splice import Splice
from pdproxy.apis.stream import Stream
from pdproxy.flow.call import Call, Sink
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.settings import FlowSettings
from pdproxy.routing.router import Job


class Errand(Struct):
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
