"""The request context: what a client asked for, which is fixed, and the progress made on it."""

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct

from pdproxy.apis import APIS, Api
from pdproxy.apis.answer import Editor
from pdproxy.apis.body import EMPTY, Body, Edits
from pdproxy.apis.errors import Refusal
from pdproxy.apis.meter import UsageMeter
from pdproxy.apis.prompt import SALT_FIELDS, read_prompt
from pdproxy.apis.rawjson import split_array
from pdproxy.apis.splice import Splice
from pdproxy.apis.stream import Stream
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.deadlines import Deadlines
from pdproxy.flow.handoff import Handoff
from pdproxy.flow.record import AccessRecord, AttemptRecord
from pdproxy.flow.retry_state import RetryState
from pdproxy.flow.settings import FlowSettings
from pdproxy.flow.slicer import Slicer
from pdproxy.flow.writer import BufferWriter, ResponseWriter
from pdproxy.routing.jobs import Job
from pdproxy.routing.prompts import Estimator, Prompt
from pdproxy.upstream.exchange import Exchange

if TYPE_CHECKING:  # The two take the same arguments, and mypy checks them only for the first.
    from dataclasses import replace as replace
else:
    from msgspec.structs import replace as replace

EMBEDDINGS = "/v1/embeddings"
_NO_PROMPT = Prompt(0)


class Client(Struct, frozen=True, gc=False):
    """The HTTP request, as its client sent it."""

    method: str = "POST"
    path: str = ""
    address: str = ""
    headers: Mapping[str, str] = {}


class Progress(Struct, eq=False):
    """What changes while a request is open. All the copies of its context share one."""

    # What has happened
    attempts: list[AttemptRecord] = []
    retries: list[str] = []
    """The cause of each."""
    resumes: list[str] = []
    """The method of each."""
    anomalies: list[str] = []
    model: str = ""
    """Empty unless a pool or a region lists it, so that it can be a label."""
    base_model: str = ""
    """An adapter's parent, or the model that answers to a name that is not listed."""
    pool: str = ""
    prompt: Prompt | None = None
    """Routing's estimate and fingerprints of the prompt in `prompt_of`."""
    prompt_of: Body = EMPTY
    waited_s: float = 0.0
    """The time spent in queues before the first token."""
    events_sent: int = 0
    not_resumed: str = ""
    """Why a broken stream was not resumed."""

    # What the next attempt goes by
    retry: RetryState | None = None
    avoid: set[str] = set()
    """Endpoints that it takes only if nothing else is left."""
    splittable: bool = False
    decode_only: bool = False
    """An upstream scheduler chose not to split it."""
    last_job: Job | None = None
    """The one that it had in a pool which it has left. It keeps that job's age."""
    slicer: Slicer | None = None
    """Set from its first slice on."""
    handoff: Handoff | None = None
    """Set from a prefill leg until a decode has been told of its KV."""
    splice: Splice | None = None
    """Set while the stream is being resumed."""

    # What its end has to settle
    buffered_bytes: int = 0
    """Its share of `max_buffered_bytes`."""
    cut_short: Refusal | None = None
    """What the client is told, if the proxy itself has cancelled the request's task."""
    on_end: list[Callable[[AccessRecord], None]] = []
    """Each is called once with the access record, however the request ends."""

    def release_kv(self) -> None:
        if self.handoff is not None:
            self.handoff.release(self.anomalies)
            self.handoff = None


class RequestContext(Struct, frozen=True, eq=False):
    """A step that admits a request, or makes it ready for a destination, returns a changed copy.

    Attempts only read it. They write to its `progress`, and to the parts of the way back.
    """

    id: str
    route: str
    api: Api
    generates: bool
    """False for a route such as /tokenize, which any one endpoint serves."""
    is_metered: bool
    """Tokenizing and listing models are free."""
    arrived_at: float
    """On the monotonic clock, like every time here."""
    client: Client
    deadlines: Deadlines
    estimator: Estimator
    progress: Progress
    job: Job
    """What routing knows of it. It has a prompt once a pool has taken the request."""

    # The way back
    meter: UsageMeter
    editor: Editor
    events: Stream
    """Turns the events of one attempt after another into the client's stream."""
    writer: ResponseWriter

    # What is asked for
    body: Body = EMPTY
    """The client's request, with the proxy's own edits and without any handshake's."""
    headers: dict[str, str] = {}
    """What engines get on every leg."""
    stream: bool = False
    session: str | None = None
    """A digest, never the client's own text."""
    session_name: str | None = None
    """The client's own text. It must not be logged."""
    trace_id: str | None = None

    # By whom, and on what terms
    tenant: str = ""
    key_id: str = ""
    priority: int = 0
    share: float = 1.0
    """Its tenant's weight in the queue."""
    group: str | None = None
    """Keeps it to one group of endpoints."""
    flex: bool = False
    """It runs only on spare capacity, and waits for as long as its client does."""
    needs_usage: bool = False
    """It is billed or rate limited, so its usage must be exact even if the client did not ask for it."""
    is_helper: bool = False
    may_move: bool = False
    """Its destination can be chosen again. That of a helper call, or of one choice of a fan-out, cannot."""
    from_region: str = ""
    """The region that sent it here, and that counts and bills it."""
    must_queue: bool = False
    """It waits in this region's queue, because no region has room or because it has a place there."""
    wants_heartbeat: bool = False
    """That region can read a deferred reply, which shows that the connection is alive meanwhile."""

    # Hooks
    check_body: Callable[[bytes], None] | None = None
    """Raises a Refusal if the body is not the one that the request's credentials are for."""
    finalize: Callable[[bytes], Awaitable[bytes]] | None = None
    """Gets the whole answer, or a stream's last events, and returns what the client gets instead."""
    on_exchange: Callable[[Endpoint, Exchange], None] | None = None
    """Is shown each call to an engine."""

    def __repr__(self) -> str:
        return f"<request {self.id}>"  # The fields hold prompts and keys.

    @property
    def retry(self) -> RetryState:
        self.progress.retry = self.progress.retry or RetryState()
        return self.progress.retry

    @property
    def lost_its_usage(self) -> bool:
        """The answer is complete and needs a bill, but no engine's counts came with it."""
        return self.needs_usage and self.writer.answered and not self.meter.reported().prompt

    def waited(self, seconds: float) -> None:
        """It has waited in a queue."""
        if self.flex:  # It waits for as long as its client does, so no limit counts that time.
            self.deadlines.arrived_at += seconds
        if self.writer.can_restart:
            self.progress.waited_s += seconds

    @contextmanager
    def waiting(self) -> Iterator[float]:
        """A wait outside the scheduler's queue, which counts like one in it. Gives the time that is left."""
        began = monotonic()
        try:
            yield self.queue_left_s()
        finally:
            self.waited(seconds := monotonic() - began)
            self.job.queued_s += seconds

    def queue_left_s(self) -> float:
        """The job has the sum of all the waits so far."""
        if self.flex:
            return math.inf
        deadlines = self.deadlines
        left_s = deadlines.settings.max_wait_s - self.job.queued_s
        return max(0.0, left_s if deadlines.streamed else min(left_s, deadlines.request_left_s()))

    def read_prompt(self) -> Prompt:
        """Routing's view of the prompt. It is worked out again only if an edit of the body can change it."""
        progress = self.progress
        if progress.prompt is None or not self._has_same_prompt(progress.prompt_of):
            progress.prompt, progress.prompt_of = self._read(self.body), self.body
        return progress.prompt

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

    def end_answer(self) -> None:
        if sent := self.events.position:
            self.progress.events_sent = sent
            if not (self.writer.answered and self.meter.has_all_counts()):
                self.meter.sent(self.events.output_estimate())

    def helper(self, body: Body, writer: BufferWriter) -> "RequestContext":
        """An unstreamed call on this request's behalf, within its deadlines and retries. It is not billed."""
        child = self._child(body, writer, UsageMeter(self.api))
        child.progress.retry, child.progress.avoid = self.retry, self.progress.avoid
        return replace(child, is_helper=True, stream=False, needs_usage=False)

    def sample(self, body: Body, writer: BufferWriter) -> "RequestContext":
        """The request for one choice of a fan-out. The choices wait side by side, not in turn."""
        child = self._child(body, writer, self.meter.for_sample())
        child.progress.retry, child.progress.avoid = self.retry.for_sample(), set(self.progress.avoid)
        child.events.hide_usage = self.events.hide_usage
        return replace(child, deadlines=replace(self.deadlines))

    def _child(self, body: Body, writer: BufferWriter, meter: UsageMeter) -> "RequestContext":
        own, editor = self.progress, Editor(self.api, meter, tier=self.editor.tier)
        progress = Progress(own.attempts, own.retries, own.resumes, own.anomalies, own.model)
        events = Stream(editor, writer.write)
        return replace(
            self,
            body=body,
            progress=progress,
            meter=meter,
            editor=editor,
            events=events,
            writer=writer,
            may_move=False,
        )


def open_context(
    request_id: str,
    route: str,
    api: Api,
    client: Client,
    deadlines: Deadlines,
    estimator: Estimator,
    writer: ResponseWriter,
) -> RequestContext:
    """The context of a request that has just arrived."""
    generates, meter = route in APIS, UsageMeter(api)
    editor = Editor(api, meter)
    return RequestContext(
        request_id,
        route,
        api,
        generates,
        generates or route == EMBEDDINGS,
        deadlines.arrived_at,
        client,
        deadlines,
        estimator,
        Progress(),
        Job(_NO_PROMPT),
        meter,
        editor,
        Stream(editor, writer.write),
        writer,
    )


def own_context(request_id: str, route: str, limits: FlowSettings, fields: Edits) -> RequestContext:
    """The context of a request that pdproxy makes by itself, for no client."""
    deadlines = Deadlines(limits, monotonic())
    context = open_context(request_id, route, APIS[route], Client(), deadlines, Estimator(), BufferWriter())
    return replace(context, body=EMPTY.edited(fields))
