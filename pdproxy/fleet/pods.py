"""Reading a Kubernetes pod: at which addresses it may serve. No I/O.

Most pods are one engine on one port. A pod can also run a data-parallel rank on each of several ports,
or be a worker of an engine that spans several nodes and takes requests only at its leader.
"""

import re
from itertools import count, takewhile
from typing import Any, NamedTuple

from yarl import URL

from pdproxy.fleet.settings import MAX_RANKS, EndpointSettings, KubernetesSettings

PORT_ANNOTATION = "pdproxy/port"
_BOOTSTRAP_ANNOTATIONS = ("pdproxy/bootstrap-port", "sglang.ai/bootstrap-port", "vllm.ai/bootstrap-port")
_WORKER_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/worker-index"
_GROUP_KEY_LABEL = "leaderworkerset.sigs.k8s.io/group-key"
_REVISION_LABELS = ("pdproxy/revision", "disaggregatedset.x-k8s.io/revision")
"""Unlike a Deployment's `pod-template-hash`, these are the same on both roles."""
_MULTI_PORT_FLAG = "--data-parallel-multi-port-external-lb"
_LOCAL_RANKS = re.compile(r"""(?:--data-parallel-size-local|-dpl)[=\s]+["']?(?:(\d+)|\$[({]?(\w+))""")


class Address(NamedTuple):
    settings: EndpointSettings
    certain: bool
    """If not, it becomes an endpoint only once it has shown that it has an engine's routes."""


class Pod(NamedTuple):
    addresses: tuple[Address, ...] = ()
    problem: str | None = None


def read_pod(pod: dict[str, Any], settings: KubernetesSettings) -> Pod:
    """A pod that is not ready is drained rather than removed, so that its cache is remembered."""
    meta, status = pod["metadata"], pod.get("status") or {}
    if not (host := status.get("podIP")) or status.get("phase") in ("Succeeded", "Failed"):
        return Pod()
    ready = any(c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions") or ())
    notes, labels = meta.get("annotations") or {}, meta.get("labels") or {}
    containers = (pod.get("spec") or {}).get("containers") or []
    is_worker = labels.get(_WORKER_INDEX_LABEL, "0") != "0"
    try:
        named = _read_ports(notes.get(PORT_ANNOTATION, str(settings.kubernetes_port)))
        ports = named if len(named) > 1 else _rank_ports(named[0], containers)
        bootstrap_port = next((int(notes[key]) for key in _BOOTSTRAP_ANNOTATIONS if key in notes), None)
        addresses = tuple(
            Address(
                EndpointSettings(
                    url=str(URL.build(scheme="http", host=host, port=port)),
                    bootstrap_port=bootstrap_port,
                    group=labels.get(settings.kubernetes_group_label, ""),
                    lockstep_group=labels.get(_GROUP_KEY_LABEL) or (host if len(ports) > 1 else ""),
                    revision=next(filter(None, map(labels.get, _REVISION_LABELS)), ""),
                    image=containers[0].get("image", "") if containers else "",
                    drain=not ready or bool(meta.get("deletionTimestamp")),
                ),
                certain=port in named and not is_worker,
            )
            for port in ports
        )
    except ValueError:
        return Pod(problem=f"pod {meta.get('name')} is left out: a port annotation is not a port number")
    if len(ports) == 1 and any(_MULTI_PORT_FLAG in _command(each) for each in containers):
        return Pod(
            addresses,
            f"pod {meta.get('name')} runs a rank on each of several ports, but only port {ports[0]} is "
            f"known. Annotate it with all of them, as in `{PORT_ANNOTATION}: {ports[0]}-{ports[0] + 7}`",
        )
    return Pod(addresses)


def _read_ports(text: str) -> list[int]:
    """Such as `8000`, `8000,8002` or `8000-8007`."""
    ports: list[int] = []
    for item in text.split(","):
        first, dash, last = item.partition("-")
        span = range(int(first), int(last if dash else first) + 1)
        if not 0 < len(span) <= MAX_RANKS - len(ports):
            raise ValueError(item)
        ports += span
    return list(dict.fromkeys(ports))


def _rank_ports(first: int, containers: list[dict[str, Any]]) -> range:
    """`first`, and the ports right after it that its container declares or its command line implies."""
    ranks = 1
    for container in containers:
        declared = {each.get("containerPort") for each in container.get("ports") or ()}
        in_a_row = len(list(takewhile(declared.__contains__, count(first))))
        ranks = max(ranks, in_a_row, _local_ranks(container))
    return range(first, first + min(ranks, MAX_RANKS))


def _local_ranks(container: dict[str, Any]) -> int:
    """How many ports vLLM's multi-port mode opens in this container. 0 if that cannot be told."""
    command = _command(container)
    if _MULTI_PORT_FLAG not in command or not (found := _LOCAL_RANKS.search(command)):
        return 0
    variables = {each["name"]: each.get("value", "") for each in container.get("env") or ()}
    ranks = found[1] or variables.get(found[2], "")
    return int(ranks) if ranks.isdecimal() else 0


def _command(container: dict[str, Any]) -> str:
    return " ".join([*(container.get("command") or ()), *(container.get("args") or ())])
