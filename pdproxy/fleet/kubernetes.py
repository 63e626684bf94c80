"""Endpoints from Kubernetes: the pods that match a label selector, listed once and then watched."""

import asyncio
import os
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
from yarl import URL

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.rawjson import loads
from pdproxy.common.tasks import Tasks
from pdproxy.common.text import file_text
from pdproxy.common.tls import client_context
from pdproxy.fleet.checking import UNREADABLE, fetch
from pdproxy.fleet.endpoint import EndpointSpec
from pdproxy.fleet.pods import Pod, read_pod
from pdproxy.fleet.settings import KubernetesSettings

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
WATCH_S = 45
"""Each watch is this short, so that one which has silently died is soon replaced."""
FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 8.0
_ANSWER_S = 10.0
_PAGE_PODS = 500
_MAX_EVENT_BYTES = 16 * 1024 * 1024
_BURST_S = 0.02
_ADVICE = {401: "check the token", 403: "the service account needs `list` and `watch` on pods"}


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the API server answered {status}: {_ADVICE.get(status) or message[:200]}")
        self.status = status


class Cluster:
    """A client for the API server, and for a first look at its pods."""

    def __init__(self, settings: KubernetesSettings, session: aiohttp.ClientSession) -> None:
        """Raises a ValueError if the settings do not lead to an API server."""
        self._session = session
        server = URL(settings.kubernetes_url) if settings.kubernetes_url else _own_cluster()
        namespace = settings.kubernetes_namespace or _own_namespace()
        self._pods = server / "api/v1" / ("pods" if namespace == "*" else f"namespaces/{namespace}/pods")
        # The account's token is for its own cluster alone.
        own = settings.kubernetes_url is None
        self._token_file = settings.kubernetes_token_file or (SERVICE_ACCOUNT / "token" if own else None)
        ca_file = settings.kubernetes_ca_file or (SERVICE_ACCOUNT / "ca.crt" if own else None)
        try:
            self._tls = client_context(ca_file) if ca_file else None
        except OSError:
            raise ValueError(f"kubernetes_ca_file: {ca_file} is not a file of PEM certificates") from None

    @asynccontextmanager
    async def get(self, query: dict[str, str], timeout_s: float) -> AsyncIterator[aiohttp.ClientResponse]:
        token = file_text(self._token_file.read_bytes()).strip() if self._token_file else ""
        async with self._session.get(
            self._pods.with_query(query),
            headers={"Authorization": f"Bearer {token}"} if token else {},
            ssl=self._tls or True,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=timeout_s, connect=_ANSWER_S),
        ) as response:
            if response.status != 200:
                message = ""
                with suppress(*SHAPE_ERRORS):
                    message = str(loads(await response.read())["message"])
                raise _Refused(response.status, message)
            yield response

    async def is_engine(self, url: str) -> bool:
        """Whether a pod lists models at `url`, or wants a key for that. `/health` would not tell: the
        workers of a multi-node SGLang server answer it too."""
        with suppress(OSError, *UNREADABLE):
            status, raw, _ = await fetch(self._session, f"{url}/v1/models", {}, None, _ANSWER_S)
            return status == 401 or (status == 200 and "data" in loads(raw))
        return False


class PodWatch:
    def __init__(
        self,
        cluster: Cluster,
        settings: KubernetesSettings,
        role_name: str,
        report: Callable[[list[EndpointSpec] | None, str | None], None],
    ) -> None:
        """`report` gets the endpoint specs, or None to keep the last ones, and what went wrong."""
        self._cluster = cluster
        self._settings = settings
        self._role_name = role_name
        self._query = {"labelSelector": settings.selectors()[role_name]}
        self._report = report
        self._pods: dict[str, Pod] = {}
        """By uid."""
        self._version: str | None = None
        self._problem: str | None = None
        """Why the API server cannot be followed just now."""
        self._tasks = Tasks()
        self._publishing: asyncio.Task[None] | None = None
        self._checks: dict[tuple[str, str], asyncio.Task[None]] = {}
        """For each uncertain address, by its pod's uid and its URL."""
        self._confirmed: set[tuple[str, str]] = set()

    async def run(self) -> None:
        try:
            await self._follow()
        finally:
            await self._tasks.close()
            self._checks.clear()

    async def _follow(self) -> None:
        pause_s = FIRST_PAUSE_S
        while True:
            try:
                if self._version is None:
                    await self._list()
                await self._watch()
                pause_s = FIRST_PAUSE_S
            except (_Refused, aiohttp.ClientError, OSError, *SHAPE_ERRORS) as error:
                self._version = None
                if not (isinstance(error, _Refused) and error.status == 410):  # That one is routine.
                    self._problem = f"kubernetes: {_described(error)}"
                    self._report(None, self._problem)
                    pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))

    async def _list(self) -> None:
        pods: dict[str, Pod] = {}
        query = self._query | {"limit": str(_PAGE_PODS)}
        while True:
            async with self._cluster.get(query, _ANSWER_S) as response:
                page = loads(await response.read())
            pods |= {pod["metadata"]["uid"]: read_pod(pod, self._settings) for pod in page["items"] or ()}
            if not (token := page["metadata"].get("continue")):
                break
            query["continue"] = token
        self._pods, self._version = pods, page["metadata"]["resourceVersion"]
        self._problem = None
        self._publish()

    async def _watch(self) -> None:
        query = self._query | {
            "watch": "true",
            "resourceVersion": self._version or "",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_S),
        }
        async with self._cluster.get(query, WATCH_S + _ANSWER_S) as response:
            rest = b""
            while chunk := await response.content.readany():
                *lines, rest = (rest + chunk).split(b"\n")
                if len(rest) > _MAX_EVENT_BYTES:
                    raise ValueError("an event is too long")
                for line in filter(bytes.strip, lines):
                    self._apply(loads(line))

    def _apply(self, event: dict[str, Any]) -> None:
        kind, subject = event["type"], event["object"]
        if kind == "ERROR":
            raise _Refused(subject.get("code", 500), subject.get("message", ""))
        self._version = subject["metadata"]["resourceVersion"]
        if kind == "DELETED":
            self._pods.pop(subject["metadata"]["uid"], None)
        elif kind != "BOOKMARK":
            self._pods[subject["metadata"]["uid"]] = read_pod(subject, self._settings)
        self._changed()

    def _publish(self) -> None:
        addresses = {
            (uid, each.settings.url): each for uid, pod in self._pods.items() for each in pod.addresses
        }
        for key in self._checks.keys() - addresses.keys():
            self._checks.pop(key).cancel()
        self._confirmed &= addresses.keys()
        for key, (settings, certain) in addresses.items():
            if not (certain or settings.drain or key in self._checks):
                self._checks[key] = self._tasks.spawn(self._confirm(key), f"confirm {settings.url}")
        serving = [each.settings for key, each in addresses.items() if each.certain or key in self._confirmed]
        # A new pod can have the address of one that is still terminating. The first spec of a URL counts.
        serving.sort(key=lambda settings: settings.drain)
        problems = (f"kubernetes: {pod.problem}" for pod in self._pods.values() if pod.problem)
        problem = self._problem or next(problems, None)
        self._report([EndpointSpec(self._role_name, settings, "kubernetes") for settings in serving], problem)

    async def _confirm(self, key: tuple[str, str]) -> None:
        """Ask an uncertain address until it answers like an engine. A rank can open its port late."""
        pause_s = FIRST_PAUSE_S
        while not await self._cluster.is_engine(key[1]):
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        self._confirmed.add(key)
        self._changed()

    def _changed(self) -> None:
        """Publish soon, and once for a burst of changes, because each time costs a pass over all pods."""
        if not self._publishing or self._publishing.done():
            self._publishing = self._tasks.spawn(self._publish_soon(), f"publish {self._role_name} pods")

    async def _publish_soon(self) -> None:
        await asyncio.sleep(_BURST_S)
        self._publish()


def _own_cluster() -> URL:
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        raise ValueError(
            "kubernetes_url: outside a cluster, selectors need this setting. "
            "With `kubectl proxy` running, it is http://127.0.0.1:8001."
        )
    return URL.build(scheme="https", host=host, port=int(os.environ.get("KUBERNETES_SERVICE_PORT", 443)))


def _own_namespace() -> str:
    try:
        return (SERVICE_ACCOUNT / "namespace").read_text().strip()
    except OSError:
        return "default"


def _described(error: Exception) -> str:
    """Other errors can quote a header, and with it the token."""
    return str(error) if isinstance(error, _Refused | OSError) and str(error) else type(error).__name__
