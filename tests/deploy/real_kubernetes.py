"""The chart, the example engines and discovery against a real API server. `make test-kubernetes` runs it."""

import copy
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from pdproxy.fleet import kubernetes
from tests.config import recipes
from tests.deploy.chart import CHART, EVERYTHING, OPERATORS, Rendered
from tests.deploy.cluster import Cluster
from tests.fleet.site import Site
from tests.real_engines.install import cached, run
from tests.replicas.processes import eventually
from tests.sim.legs import CHAT, body_for
from tests.support.redis import RedisServer
from tests.support.rig import until

VALIDATORS = ("keda@0.4.2", "prometheus-operator@6.0.0", "gateway-api@2.0.0")


@pytest.fixture
async def site():
    async with Site() as site:
        yield site


@pytest.fixture
async def cluster(site, tmp_path):
    cluster = Cluster(tmp_path)
    await site.enter_async_context(cluster.store())
    return cluster


def custom_resources(objects):
    built_in = ("v1", "apps/", "policy/", "rbac.", "networking.")
    return [each for each in objects if not each["apiVersion"].startswith(built_in)]


async def test_the_chart_installs_upgrades_and_uninstalls_under_the_strictest_pod_security(site, cluster):
    await site.enter_async_context(cluster.api_server())
    await cluster.ready()
    for resource in custom_resources(Rendered(**OPERATORS).objects + recipes.manifests()):
        await cluster.define(resource)
    await cluster.kubectl("apply", "--validate=strict", "-f", recipes.CONFIG / "kubernetes")
    await cluster.kubectl("create", "namespace", "llm")
    await cluster.kubectl("label", "namespace", "llm", "pod-security.kubernetes.io/enforce=restricted")
    everywhere = {"config": {"kubernetes_namespace": "*"}, "usage": {"enabled": True, "existingClaim": "all"}}
    for values in ({}, EVERYTHING, everywhere):
        await cluster.helm("upgrade", "--install", "pdproxy", CHART, "--namespace", "llm", **values)
        listed = {"apiVersion": "v1", "kind": "List", "items": Rendered(**values).objects}
        await cluster.kubectl("apply", "--validate=strict", "--dry-run=server", "-f", "-", given=listed)
        workloads = (await cluster.get("deployments,statefulsets", "-n", "llm"))["items"]
        assert sorted(each["metadata"]["name"] for each in workloads) == ["pdproxy", "pdproxy-redis"]
        for workload in workloads:
            spec = workload["spec"]["template"]["spec"]
            for claim in workload["spec"].get("volumeClaimTemplates", []):  # As its controller would.
                spec["volumes"].append(claim["metadata"] | {"persistentVolumeClaim": {"claimName": "own"}})
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
            await cluster.kubectl("create", "-n", "llm", "--dry-run=server", "-f", "-", given=pod)
    await cluster.helm("uninstall", "pdproxy", "--namespace", "llm")
    left = await cluster.get("all,clusterroles", "-A", "-l", "app.kubernetes.io/instance=pdproxy")
    assert left["items"] == []


def test_the_custom_resources_fit_their_operators_schemas():
    packages = [f"@kubernetes-models/{each}" for each in VALIDATORS]
    folder = cached(
        "resource-validators",
        lambda folder: run("npm", "install", "--ignore-scripts", "--prefix", folder, *packages),
    )
    resources = custom_resources(Rendered(**EVERYTHING).objects)
    spoilt = copy.deepcopy(next(each for each in resources if each["kind"] == "ScaledObject"))
    spoilt["spec"] |= {"minReplicaCount": "one", "maxReplicas": 3}
    output = subprocess.check_output(
        ["node", Path(__file__).with_name("validate_resources.cjs")],
        input=json.dumps([*resources, spoilt]).encode(),
        env=os.environ | {"NODE_PATH": str(folder / "node_modules")},
    )
    assert json.loads(output) == [[]] * 5 + [["/spec/minReplicaCount", "/spec/maxReplicas"]]


async def test_a_proxy_with_the_charts_settings_stays_in_its_service_while_no_engine_runs(
    site, cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    await site.enter_async_context(cluster.api_server())
    await cluster.ready()
    redis = {"bundled": False, "url": site.enter_context(RedisServer()).url}
    await cluster.helm("install", "pdproxy", CHART, redis=redis, config={"outage_wait_s": 0.1})
    await cluster.issue_token()
    settings = yaml.safe_load((await cluster.get("configmap", "pdproxy"))["data"]["pdproxy.yaml"])
    (container,) = (await cluster.get("deployment", "pdproxy"))["spec"]["template"]["spec"]["containers"]
    on_loopback = {"host": "127.0.0.1", "admin_host": "127.0.0.1", "port": 0, "admin_port": 0}
    replica = await site.replica(ready=False, **settings | on_loopback)

    async def status(probe):
        return (await replica.call("GET", container[probe]["httpGet"]["path"])).status

    await eventually(lambda: status("readinessProbe"), 200)
    assert await status("livenessProbe") == 200
    async with site.http.post(replica.url + CHAT, json=body_for(CHAT)) as answer:
        assert (answer.status, "Retry-After" in answer.headers) == (503, True)
    engines = await site.pair()
    for engine in engines:
        await cluster.run_pod(engine.role, engine, labels={"app": "engine"})
    await replica.using(*engines)
    await replica.chat()


async def test_pods_are_followed_with_the_charts_own_account(site, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    prefill, decode = await site.pair()
    late, later = await site.engine("decode"), await site.engine("decode")
    async with cluster.api_server():
        await cluster.ready()
        await cluster.helm("install", "pdproxy", CHART)
        await cluster.issue_token()
        await cluster.run_pod("prefill", prefill)
        await cluster.run_pod("decode", decode)
        await cluster.run_pod("late", late, ready=False)
        replica = await site.replica(
            prefill_selector="role=prefill", decode_selector="role in (decode,other)"
        )
        assert (await replica.chat()).decode == decode.url

        await cluster.run_pod("late", late)
        await replica.using(prefill, decode, late)
        await cluster.kubectl("label", "pod", "decode", "role=none", "--overwrite")
        await replica.using(prefill, late)

    await until(lambda: replica.app.state()["pools"][0]["discovery_problem"])
    assert (await replica.chat()).decode == late.url
    async with cluster.api_server():
        await cluster.ready()
        await cluster.kubectl("delete", "serviceaccount", "pdproxy")  # Which revokes its token.
        await cluster.kubectl("create", "serviceaccount", "pdproxy")
        await cluster.issue_token()
        await cluster.run_pod("later", later)
        await cluster.kubectl("delete", "pod", "late")
        await until(lambda: replica.usable == {prefill.url, later.url}, 60)
        assert (await replica.chat()).decode == later.url
