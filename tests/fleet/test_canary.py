"""A canary can be told from the rest, and reached on purpose."""

import json

import pytest

from pdproxy.observe import metrics
from tests.fleet.test_pairing import grouped
from tests.fleet.trainer import SIM, load, trained_fleet
from tests.sim.legs import CHAT, body_for
from tests.support.rig import until

TO_CANARY = {"X-Pdproxy-Group": "canary", "X-Pdproxy-Admin-Token": "secret"}


@pytest.fixture
async def fleet(site, tmp_path):
    stable, canary = await site.pair(**SIM), await site.pair(version="0.33.0", **SIM)
    settings = {
        "groups": {"stable": 1, "canary": 0},
        "admin_token": "secret",
        "usage_file": tmp_path / "usage",
    }
    return await site.replica(**grouped(stable=stable, canary=canary), **settings), canary


async def test_an_operator_can_choose_the_group_and_a_client_cannot(fleet):
    replica, canary = fleet
    assert (await replica.chat()).group == "stable"
    for token in ({}, {"X-Pdproxy-Admin-Token": "guess"}):
        assert (await replica.post({"X-Pdproxy-Group": "canary"} | token)).status == 403
    assert (await replica.post(TO_CANARY | {"X-Pdproxy-Group": "typo"})).status == 400
    assert not canary[1].requests
    assert (await replica.chat(headers=TO_CANARY)).group == "canary"
    assert "secret" not in str(dict(canary[1].requests[-1].headers))


async def test_the_group_and_the_version_are_on_record_everywhere(fleet, tmp_path):
    replica, canary = fleet

    async def admin(path):
        base = f"http://127.0.0.1:{replica.app.admin_port}"
        return await replica.call("GET", path, None, {"x-api-key": "secret"}, base)

    canary[1].inject("refuse")
    report = await replica.chat(headers=TO_CANARY, stream=True)
    (row,) = (await admin(f"/admin/requests?id={report.id}")).json["requests"]
    for record in (row, row["attempts"][0], json.loads((tmp_path / "usage").read_text())):
        assert (record["group"], record["version"]) == ("canary", "0.33.0")
    samples = (await admin("/metrics")).raw.decode().splitlines()
    named = {line.partition("{")[0] for line in samples if 'group="canary"' in line and '"0.33.0"' in line}
    wanted = ("requests_total", "failed_attempts_total", "ttft_seconds_count", "tokens_total")
    assert named >= {f"pdproxy_group_{name}" for name in wanted}
    sides = (await admin("/admin/activity")).json["comparison"]["sides"]
    figures = {each["group"]: (each["versions"], each["requests"], each["failed_attempts"]) for each in sides}
    assert figures == {"stable": (["0.32.0"], 0, 0), "canary": (["0.33.0"], 1, 1)}


async def test_the_series_of_old_weights_end(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_VERSIONS", 2)
    async with trained_fleet("vllm", probe_interval_s=0.01) as rig:
        for step in "123":
            await load(step, *rig.engines)
            await until(lambda step=step: all(rig.state_of(e)["version"][-1] == step for e in rig.engines))
            await rig.post(CHAT, body_for(CHAT))
        await rig.report()
        assert [
            await rig.metric("pdproxy_group_requests_total", version=f"0.32.0/{step}") for step in "123"
        ] == [
            0,
            1,
            1,
        ]
