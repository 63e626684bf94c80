"""Pods with a rank on each of several ports, and the workers of engines that span several nodes."""

from time import monotonic

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pdproxy.fleet.pods import read_pod
from pdproxy.fleet.settings import KubernetesSettings
from pdproxy.flow.specs import usable_specs
from tests.fleet.api_server import pod
from tests.fleet.test_discovery import cluster, problem, started  # noqa: F401
from tests.support.rig import until

MULTI_PORT = "--data-parallel-multi-port-external-lb"
WORKER = {"leaderworkerset.sigs.k8s.io/worker-index": "1"}


def read(annotation=None, containers=(), labels=None):
    notes = {} if annotation is None else {"pdproxy/port": annotation}
    described = {
        "metadata": {"name": "e", "annotations": notes, "labels": labels},
        "spec": {"containers": list(containers)},
        "status": {"podIP": "127.0.0.1"},
    }
    found = read_pod(described, KubernetesSettings())
    ports = {int(each.settings.url.rpartition(":")[2]): each.certain for each in found.addresses}
    return ports, found.problem


def declaring(*ports):
    return {"ports": [{"containerPort": port} for port in ports]}


@pytest.mark.parametrize(
    ("annotation", "ports"),
    [(None, [8000]), ("9000", [9000]), ("8000-8003", range(8000, 8004)), (" 81, 83 - 84,81", [81, 83, 84])],
)
def test_the_annotation_names_ports(annotation, ports):
    assert read(annotation) == (dict.fromkeys(ports, True), None)


@pytest.mark.parametrize("annotation", ["", "http", "8007-8000", "8000-", "1-99999999999", "70000"])
def test_a_bad_annotation_is_reported(annotation):
    assert read(annotation) == ({}, "pod e is left out: a port annotation is not a port number")


@pytest.mark.parametrize(
    "container",
    [
        declaring(5600, 8000, 8001, 8002, 8004),
        {"command": ["vllm", "serve"], "args": [MULTI_PORT, "--data-parallel-size-local", "3"]},
        {"args": [f"vllm serve m \\\n {MULTI_PORT} \\\n --data-parallel-size-local=3"]},
        {"args": [MULTI_PORT, '-dpl "${LOCAL}"'], "env": [{"name": "LOCAL", "value": "3"}]},
    ],
)
def test_further_ranks_are_found_from_the_pods_spec(container):
    assert read(containers=[container]) == ({8000: True, 8001: False, 8002: False}, None)


def test_an_engine_behind_a_sidecar_and_ranks_behind_one_port_are_one_address():
    assert read(containers=[declaring(8000), declaring(8001)]) == ({8000: True}, None)
    assert read(containers=[{"args": ["--data-parallel-size-local", "8"]}]) == ({8000: True}, None)


def test_ranks_that_cannot_be_counted_get_a_warning_with_the_fix():
    ports, warning = read(containers=[{"args": [MULTI_PORT, "--data-parallel-size-local", "$(nproc)"]}])
    assert ports == {8000: True}
    assert "`pdproxy/port: 8000-8007`" in warning


async def test_every_port_of_a_pod_is_an_endpoint(site, cluster):  # noqa: F811
    replica, prefill, _ = await started(site, cluster)
    ranks = [await site.engine("decode") for _ in range(3)]
    ports = ",".join(str(each.port) for each in ranks)
    cluster.put(pod("d", ranks[0], annotations={"pdproxy/port": ports}))
    await replica.using(prefill, *ranks)
    (flow,) = replica.app.pools.flows.values()
    servers = {spec.name: spec.server for spec in usable_specs(flow.pool, monotonic())}
    assert len({servers[each.url] for each in ranks}) == 1 and servers[ranks[0].url] != servers[prefill.url]
    cluster.delete("d")
    await replica.using(prefill)


async def test_a_worker_is_an_endpoint_only_if_it_takes_requests_itself(site, cluster):  # noqa: F811
    replica, prefill, leader = await started(site, cluster)
    asked = []

    async def only_health(request):
        asked.append(request.path)
        return web.Response(status=200 if request.path == "/health" else 404)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", only_health)
    follower = await site.enter_async_context(TestServer(app))
    follower.role = "decode"
    serving = await site.engine("decode", api_key="its own")
    cluster.put(pod("follower", follower, labels=WORKER))
    cluster.put(pod("serving", serving, labels=WORKER))
    await until(lambda: len(asked) > 2 and serving.url in replica.endpoints)
    assert set(replica.endpoints) == {prefill.url, leader.url, serving.url}
    assert (set(asked), problem(replica)) == ({"/v1/models"}, "")
