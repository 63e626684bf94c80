"""The request context: all that is known about one request while it is open."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from pdproxy.apis import APIS, Api
from pdproxy.apis.answer import Editor
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import Json
from pdproxy.apis.meter import UsageMeter
from pdproxy.apis.prompt import SALT_FIELDS, read_prompt
from pdproxy.apis.rawjson import split_array
from pdproxy.apis.splice import Splice
from pdproxy.apis.stream import Stream
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.deadlines import Deadlines
from pdproxy.flow.retry_state import RetryState
from pdproxy.flow.slicer import Slicer
from pdproxy.flow.writer import BufferWriter, ResponseWriter
from pdproxy.routing.jobs import Job
from pdproxy.routing.prompts import Estimator, Prompt
from pdproxy.upstream.exchange import Exchange

if TYPE_CHECKING:
    from pdproxy.flow.record import AccessRecord, AttemptRecord

EMBEDDINGS = "/v1/embeddings"
_INHERITED = (
    *("client_headers", "headers", "tenant", "session", "priority", "share", "group", "avoid", "model"),
    *("decode_only", "on_exchange", "attempts", "retries", "resumes", "anomalies"),
)


_LATER: Any = None
"""Stands for a field that is set when the request enters a destination."""


class RequestContext(Struct, eq=False):
    id: str
    route: str
    api: Api
    arrived_at: float
    """On the monotonic clock, like every time here."""
    writer: ResponseWriter
    deadlines: Deadlines
    estimator: Estimator

    # Who asked, and for what
    method: str = "POST"
    path: str = ""
    """As the client wrote it. `route` is from a fixed set."""
    client_address: str = ""
    client_headers: Mapping[str, str] = {}
    generates: bool = False
    """False for a route such as /tokenize, which any one endpoint serves. It follows from `route`."""
    is_metered: bool = False
    """Tokenizing and listing models are free. It follows from `route`."""
    tenant: str = ""
    key_id: str = ""
    body: Body = Body({})
    """The client's request, with the proxy's own edits and without any handshake's."""
    buffered_bytes: int = 0
    """This request's share of `max_buffered_bytes`."""
    cut_short: Refusal | None = None
    """What the client is told, if the proxy itself has cancelled the request's task."""
    stream: bool = False
    session: str | None = None
    """A digest, never the client's own text."""
    session_name: str | None = None
    """The client's own text. It must not be logged."""
    from_region: str = ""
    """The region that sent it here, and that counts and bills it."""
    wants_heartbeat: bool = False
    """That region can read a deferred reply, which shows that the connection is alive meanwhile."""
    trace_id: str | None = None

    # On what terms
    priority: int = 0
    share: float = 1.0
    """Its tenant's weight in the queue."""
    group: str | None = None
    """Keeps it to one group of endpoints."""
    avoid: frozenset[str] = frozenset()
    """Endpoints that it takes only if nothing else is left."""
    decode_only: bool = False
    """An upstream scheduler chose not to split it."""
    must_queue: bool = False
    """No region has room, so it waits in this one's queue."""
    needs_usage: bool = False
    """It is billed or rate limited, so its usage must be exact even if the client did not ask for it."""
    hides_usage: bool = False
    """The engine was asked for a usage event that the client did not ask for."""
    hides_running_usage: bool = False
    """The same for a usage on every event."""

    # Where it is served
    pool: str = ""
    model: str = ""
    """Empty unless a pool or a region lists it, so that it can be a label."""
    job: Job = _LATER
    """What routing knows of it."""
    parent_job: Job | None = None
    """For a helper call, the job whose place in the queue and whose failed endpoints it shares."""
    is_helper: bool = False
    splittable: bool = False
    headers: dict[str, str] = {}
    """What engines get on every leg."""
    engine_body: Body = _LATER
    """What the next attempt sends, before the handshake's edits. It differs from `body` after a resume."""
    slicer: Slicer | None = None
    """Set from its first slice on."""
    splice: Splice | None = None
    """Set while the stream is being resumed."""
    meter: UsageMeter = _LATER
    editor: Editor = _LATER
    events: Stream = _LATER
    """Turns the events of one attempt after another into the client's stream."""
    prompt: Prompt | None = None
    """Routing's estimate and fingerprints of the prompt."""
    _prompt_of: Body = _LATER
    _retry: RetryState | None = None

    # Hooks
    check_body: Callable[[bytes], None] | None = None
    """Raises a Refusal if the body is not the one that the request's credentials are for."""
    rewrite: Callable[[Json], bool] | None = None
    """Edits each parsed event, or the whole answer, and says whether it changed anything."""
    finalize: Callable[[bytes], Awaitable[bytes]] | None = None
    """Gets the whole answer, or a stream's last events, and returns what the client gets instead."""
    on_exchange: Callable[[Endpoint, Exchange], None] | None = None
    """Is shown each call to an engine."""
    on_end: "list[Callable[[AccessRecord], None]]" = []
    """Each is called once with the access record, however the request ends."""

    # What has happened
    attempts: "list[AttemptRecord]" = []
    retries: list[str] = []
    """The cause of each."""
    resumes: list[str] = []
    """The method of each."""
    anomalies: list[str] = []
    waited_s: float = 0.0
    """The time spent in queues before the first token."""
    events_sent: int = 0
    not_resumed: str = ""
    """Why a broken stream was not resumed."""

    def __post_init__(self) -> None:
        self.generates = self.route in APIS
        self.is_metered = self.generates or self.route == EMBEDDINGS
        self.meter = UsageMeter(self.api, self.body)

    def __repr__(self) -> str:
        return f"<request {self.id}>"  # The fields hold prompts and keys.

    @property
    def retry(self) -> RetryState:
        if self._retry is None:
            self._retry = RetryState()
        return self._retry

    @property
    def lost_its_usage(self) -> bool:
        """The answer is complete and needs a bill, but no engine's counts came with it."""
        return self.needs_usage and self.writer.answered and not self.meter.reported().prompt

    def waited(self, seconds: float) -> None:
        """It has waited in a queue."""
        self.deadlines.queued_s += seconds
        if self.writer.can_restart:
            self.waited_s += seconds

    def avoid_endpoints(self, names: Iterable[str]) -> None:
        """From now on, use these only if nothing else is left. A helper call tells its parent too."""
        self.avoid = self.avoid.union(names)
        for job in (self.job if self.generates else None, self.parent_job):
            if job is not None:
                job.avoid |= self.avoid

    def read_prompt(self) -> Prompt:
        """Routing's view of the prompt. It is worked out again only if an edit of the body can change it."""
        if self.prompt is None or not self._has_same_prompt(self._prompt_of):
            self.prompt, self._prompt_of = self._read(self.body), self.body
        return self.prompt

    def read_first_prompt(self) -> Prompt:
        """The same, but of a list of prompts it reads only the first."""
        prompt, body = self.read_prompt(), self.body
        if self.api.prompts(body) == 1:
            return prompt
        lists = {key: raw for key in self.api.prompt_fields if (raw := body.raw(key)) and raw[:1] == b"["}
        return self._read(
            body.edited({key: b"".join(split_array(raw)[:1]) or raw for key, raw in lists.items()})
        )

    def _read(self, body: Body) -> Prompt:
        text, media, token_ids, salt = read_prompt(self.api, body)
        return self.estimator.read(body.text("model") or "", salt, text, media=media, token_ids=token_ids)

    def _has_same_prompt(self, other: Body) -> bool:
        keys = ("model", *self.api.prompt_fields, *SALT_FIELDS)
        return other is self.body or all(other.fields.get(key) is self.body.fields.get(key) for key in keys)

    def start_answer(self, private_fields: frozenset[str]) -> None:
        """Set up the way back, for a destination whose answers may hold these fields."""
        self.engine_body = self.meter.body = self.body
        self.editor = Editor(self.api, private_fields, self.meter, self.rewrite)
        self.events = Stream(
            self.editor,
            self.writer.write,
            hide_usage=self.hides_usage,
            hide_running_usage=self.hides_running_usage,
        )

    def end_answer(self) -> None:
        if sent := self.events.position:
            self.events_sent, self.meter.sent_output = sent, self.events.output_estimate()

    def helper(self, body: Body, writer: BufferWriter, route: str | None = None) -> "RequestContext":
        """An unstreamed call on this request's behalf, within its deadlines and retries. It is not billed."""
        child = self._child(body, route or self.route, writer, self.deadlines)
        child.is_helper, child._retry, child.parent_job = True, self.retry, self.job
        return child

    def sample(self, body: Body, writer: BufferWriter) -> "RequestContext":
        """The request for one choice of a fan-out."""
        child = self._child(body, self.route, writer, self.deadlines.for_sample())
        child._retry, child.stream, child.hides_usage = self.retry.for_sample(), self.stream, self.hides_usage
        child.needs_usage = self.needs_usage
        child.meter.expected_hit = self.meter.expected_hit
        return child

    def _child(self, body: Body, route: str, writer: BufferWriter, deadlines: Deadlines) -> "RequestContext":
        api = APIS.get(route, self.api)
        child = RequestContext(self.id, route, api, self.arrived_at, writer, deadlines, self.estimator)
        child.body = body
        for name in _INHERITED:
            setattr(child, name, getattr(self, name))
        return child
