"""Endpoints from Kubernetes: the pods that match a label selector, listed once and then watched."""

import asyncio
import os
import random
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
from yarl import URL

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.rawjson import loads
from pdproxy.fleet.endpoint import Offer
from pdproxy.fleet.settings import EndpointSettings, KubernetesSettings

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
WATCH_S = 45
"""Each watch is this short, so that one which has silently died is soon replaced."""
FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 8.0
_ANSWER_S = 10.0
_PAGE_PODS = 500
_MAX_EVENT_BYTES = 16 * 1024 * 1024
_PORT = "pdproxy/port"
_BOOTSTRAP_PORTS = ("pdproxy/bootstrap-port", "sglang.ai/bootstrap-port", "vllm.ai/bootstrap-port")
_ADVICE = {401: "check the token", 403: "the service account needs `list` and `watch` on pods"}


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the API server answered {status}: {_ADVICE.get(status) or message[:200]}")
        self.status = status


class Cluster:
    """The way to an API server's pods."""

    def __init__(self, settings: KubernetesSettings, session: aiohttp.ClientSession) -> None:
        """Raises a ValueError if there is none."""
        self._session = session
        server = URL(settings.kubernetes_url) if settings.kubernetes_url else _own_cluster()
        namespace = settings.kubernetes_namespace or _own_namespace()
        self._pods = server / "api/v1" / ("pods" if namespace == "*" else f"namespaces/{namespace}/pods")
        # The account's token is for its own cluster alone.
        own = settings.kubernetes_url is None
        self._token_file = settings.kubernetes_token_file or (SERVICE_ACCOUNT / "token" if own else None)
        ca_file = settings.kubernetes_ca_file or (SERVICE_ACCOUNT / "ca.crt" if own else None)
        try:
            self._tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
        except OSError:
            raise ValueError(f"kubernetes_ca_file: {ca_file} is not a file of PEM certificates") from None

    @asynccontextmanager
    async def get(self, query: dict[str, str], timeout_s: float) -> AsyncIterator[aiohttp.ClientResponse]:
        token = self._token_file.read_text("utf-8-sig").strip() if self._token_file else ""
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


class PodWatch:
    def __init__(
        self,
        cluster: Cluster,
        settings: KubernetesSettings,
        role_name: str,
        report: Callable[[list[Offer] | None, str | None], None],
    ) -> None:
        """`report` gets the offers, or None to keep the last ones, and what went wrong."""
        self._cluster = cluster
        self._settings = settings
        self._role_name = role_name
        self._query = {"labelSelector": settings.selectors()[role_name]}
        self._report = report
        self._pods: dict[str, Offer | str | None] = {}
        """By uid: its offer, or what is wrong with it, or None while it has no address."""
        self._version: str | None = None

    async def run(self) -> None:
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
                    self._report(None, f"kubernetes: {_described(error)}")
                    pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))

    async def _list(self) -> None:
        pods: dict[str, Offer | str | None] = {}
        query = self._query | {"limit": str(_PAGE_PODS)}
        while True:
            async with self._cluster.get(query, _ANSWER_S) as response:
                page = loads(await response.read())
            pods |= {pod["metadata"]["uid"]: self._read(pod) for pod in page["items"] or ()}
            if not (token := page["metadata"].get("continue")):
                break
            query["continue"] = token
        self._pods, self._version = pods, page["metadata"]["resourceVersion"]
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
            self._pods[subject["metadata"]["uid"]] = self._read(subject)
        self._publish()

    def _publish(self) -> None:
        offers = [each for each in self._pods.values() if isinstance(each, Offer)]
        # A new pod can have the address of one that is still going. The first offer of a URL counts.
        offers.sort(key=lambda offer: offer.settings.drain)
        self._report(offers, next((each for each in self._pods.values() if isinstance(each, str)), None))

    def _read(self, pod: dict[str, Any]) -> Offer | str | None:
        """A pod that is not ready is drained rather than removed, so that its cache is remembered."""
        meta, status, settings = pod["metadata"], pod.get("status") or {}, self._settings
        if not (address := status.get("podIP")) or status.get("phase") in ("Succeeded", "Failed"):
            return None
        ready = any(c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions") or ())
        notes = meta.get("annotations") or {}
        try:
            port = int(notes.get(_PORT, settings.kubernetes_port))
            endpoint = EndpointSettings(
                url=str(URL.build(scheme="http", host=address, port=port)),
                bootstrap_port=next((int(notes[key]) for key in _BOOTSTRAP_PORTS if key in notes), None),
                group=(meta.get("labels") or {}).get(settings.kubernetes_group_label, ""),
                drain=not ready or bool(meta.get("deletionTimestamp")),
            )
        except ValueError:
            return f"kubernetes: pod {meta.get('name')} is left out: a port annotation is not a port number"
        return Offer(self._role_name, endpoint, "kubernetes")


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
