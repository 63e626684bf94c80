"""Endpoints from DNS and Kubernetes."""

import socket

import pytest

from pdproxy.config import ConfigError
from pdproxy.fleet import dns, kubernetes
from pdproxy.fleet.departures import MISSED_S, Departures
from pdproxy.fleet.endpoint import EndpointSpec
from pdproxy.fleet.settings import EndpointSettings
from tests.fleet.api_server import ApiServer, pod
from tests.support.rig import until

SELECTORS = {"prefill_selector": ["role=prefill"], "decode_selector": ["role=decode"]}


@pytest.fixture
async def cluster(site, tmp_path, monkeypatch):
    """The proxy finds it as it would from inside a pod."""
    server = await site.enter_async_context(ApiServer(tmp_path))
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setattr(kubernetes, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    return server


def problem(replica):
    return replica.app.state()["pools"][0]["discovery_problem"] or ""


async def started(site, cluster, **settings):
    prefill, decode = await site.pair()
    cluster.put(pod("p", prefill))
    cluster.put(pod("d", decode))
    replica = await site.replica(**SELECTORS, **settings)
    await until(lambda: cluster.open_watches == 2)
    return replica, prefill, decode


@pytest.mark.parametrize("annotation", ["sglang.ai/bootstrap-port", "vllm.ai/bootstrap-port"])
async def test_pods_are_known_before_the_proxy_is_ready(site, cluster, annotation):
    engines = [await site.engine(role, "sglang") for role in ("prefill", "decode", "decode")]
    engines[0].inject("refuse", path="/server_info", status=404, times=None)
    for number, engine in enumerate(engines):
        notes = {annotation: str(engine.bootstrap_port)} if engine.role == "prefill" else {}
        cluster.put(pod(f"e{number}", engine, labels={"pdproxy/group": "v2"}, annotations=notes))
    cluster.put(pod("odd", engines[1], annotations={annotation: "eighty"}))
    cluster.put(pod("pending", engines[1]) | {"status": {"phase": "Pending"}})
    replica = await site.replica(engine="sglang", **SELECTORS)
    assert replica.usable == {engine.url for engine in engines}
    assert {(each["group"], each["source"]) for each in replica.endpoints.values()} == {("v2", "kubernetes")}
    assert "pod odd is left out" in problem(replica)
    await replica.chat()


async def test_a_pod_serves_from_ready_until_it_terminates_and_finishes_its_streams(site, cluster):
    replica, prefill, old = await started(site, cluster)
    new = await site.engine("decode")
    finish = await replica.held_stream(old)
    cluster.put(pod("new", new, ready=False))
    await until(lambda: replica.endpoints.get(new.url, {}).get("healthy"))
    assert new.url not in replica.usable
    cluster.put(pod("new", new))
    cluster.put(pod("d", old, deletionTimestamp="2026-01-01T00:00:00Z"))
    await replica.using(prefill, new)
    cluster.delete("d")
    assert (await replica.chat()).decode == new.url
    await finish()
    await until(lambda: old.url not in replica.endpoints)


async def test_a_pod_that_vanishes_turns_the_headline_amber_until_another_takes_its_place(site, cluster):
    async def headline():
        return (await replica.admin("GET", "/admin/activity")).json["headline"]

    lost, new = await site.engine("decode"), await site.engine("decode")
    cluster.put(pod("lost", lost))
    replica, prefill, decode = await started(site, cluster)
    cluster.delete("lost")
    await until(lambda: lost.url not in replica.endpoints)
    assert await headline() == {"level": "warn", "text": "An endpoint is missing"}
    cluster.put(pod("new", new))
    await replica.using(prefill, decode, new)
    assert (await headline())["text"] == "Ready"


@pytest.mark.parametrize(
    ("listings", "missing"),
    [
        (["ab", "a"], "b"),
        (["ab", ""], "ab"),
        (["", "ab", "a"], "b"),
        (["ab", "", "b"], "a"),
        (["ab", "abc", "bc", "bcd", "cd"], ""),
        (["ab", "b", "bc"], ""),
        (["az", "a"], ""),
    ],
)
def test_a_server_is_missed_for_a_while_unless_it_was_replaced_or_drained(listings, missing):
    departures = Departures()
    for names in listings:
        specs = [EndpointSpec("decode", EndpointSettings(url=f"http://{name}"), "dns") for name in names]
        departures.note("decodes", specs, {"http://z"}, 0)
    assert departures.missing(5) == {f"http://{name}": 5 for name in missing}
    assert not departures.missing(MISSED_S + 1)


async def test_a_watch_resumes_where_it_ended_and_lists_again_after_a_410(site, cluster):
    replica, prefill, decode = await started(site, cluster)
    second, third = await site.engine("decode"), await site.engine("decode")
    cluster.end_watches()
    cluster.put(pod("second", second))
    await replica.using(prefill, decode, second)
    assert cluster.lists == 2
    cluster.end_watches()
    cluster.delete("second")
    cluster.put(pod("third", third))
    cluster.compact()
    await replica.using(prefill, decode, third)
    assert not problem(replica)


async def test_the_fleet_stays_while_the_token_is_refused_and_follows_once_it_is_rotated(site, cluster):
    replica, _, decode = await started(site, cluster)
    cluster.token = "second-token"
    cluster.end_watches()
    await until(lambda: "401" in problem(replica))
    await replica.chat()
    cluster.delete("p")
    cluster.rotate("second-token")
    await replica.using(decode)


async def test_a_drain_does_not_pass_to_the_next_pod_at_that_address(site, cluster):
    replica, prefill, decode = await started(site, cluster)
    await replica.admin("POST", "/admin/drain", {"url": prefill.url})
    cluster.delete("p")
    await until(lambda: prefill.url not in replica.endpoints)
    cluster.put(pod("next", prefill))
    await replica.using(prefill, decode)


async def test_outside_a_cluster_the_message_names_the_setting(site, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ConfigError, match="kubernetes_url"):
        await site.replica(**SELECTORS)


async def test_a_name_is_resolved_by_the_system(site):
    engine = await site.engine("whole")
    replica = await site.replica(unsplit=[f"dns+http://localhost:{engine.port}"])
    assert (await replica.chat()).decode == engine.url


async def test_dns_is_followed_and_its_outage_removes_nothing(site, monkeypatch):
    engine = await site.engine("whole")
    answers = [["127.0.0.1"]]

    async def resolve(host):
        answers.append(answer := answers[-1])
        if isinstance(answer, Exception):
            raise answer
        return answer

    monkeypatch.setattr(dns, "resolve", resolve)
    monkeypatch.setattr(dns, "INTERVAL_S", 0.01)
    replica = await site.replica(unsplit=[f"dns+http://engines.test:{engine.port}"])
    answers[:] = [socket.gaierror(socket.EAI_AGAIN, "try again")]
    await until(lambda: len(answers) > 6)
    assert (replica.usable, "cannot resolve engines.test" in problem(replica)) == ({engine.url}, True)
    answers[:] = [socket.gaierror(socket.EAI_NONAME, "no such name")]
    await until(lambda: not replica.endpoints)
    answers[:] = [["127.0.0.1"]]
    await replica.using(engine)
    assert not problem(replica)
