"""A short chaos run with each fault once, and proof that its judges can fail."""

from types import SimpleNamespace

import pytest

from tests.chaos import bills, traffic
from tests.chaos.faults import FAULTS, Faults
from tests.chaos.run import Chaos
from tests.chaos.site import Site
from tests.combinations.answers import Counts
from tests.sim.legs import CHAT, body_for
from tests.support.redis import RedisServer
from tests.support.rig import Rig


@pytest.mark.timeout(480)
async def test_no_fault_gives_a_wrong_answer_a_wrong_bill_a_hang_a_failure_or_a_leak():
    """If all that failed did so just after the machine stalled, a slower run must pass in its place."""
    for speed in (8, 4):
        async with Site("vllm", speed=speed) as site:
            await site.open(RedisServer(), replicas=2)
            chaos = Chaos(site, seed=1, clients=8)
            await chaos.play(FAULTS, requests=300)
            assert not (problems := chaos.problems(apart_from=chaos.out_of_cpu)), "\n".join(problems)
            assert chaos.verdicts["ok"] > 200
            assert any(resumed for resumed, _ in chaos.resumes().values())
            assert any(each.least_cached for each in chaos.results)
            if not (problems := chaos.problems()):
                return
    pytest.fail("\n".join(problems))


@pytest.mark.parametrize(
    ("broken", "fault", "problem"),
    [
        ("resuming", Faults.cut_resumable_streams, "not_resumed"),
        ("continuing", Faults.cut_resumable_streams, "not_resumed"),
        ("billing", Faults.cut_resumable_streams, "was billed too much"),
        ("reloading", Faults.reload_config, "failed: 401"),
    ],
)
async def test_a_feature_that_is_broken_on_purpose_fails_the_run(broken, fault, problem):
    async with Site("vllm", speed=8, broken=broken) as site:
        await site.open(RedisServer(), replicas=1)
        chaos = Chaos(site, seed=1, clients=0)
        async with chaos.traffic():
            await fault(chaos.faults)
        assert not chaos.excused()
        assert any(problem in each.splitlines()[0] for each in chaos.problems()), chaos.problems()


async def test_the_judge_notices_a_wrong_text_and_a_cut_one():
    asked = traffic.Question("q1", CHAT, body_for(CHAT))
    async with Rig() as rig:
        answer = await rig.post(asked.path, asked.body)
    assert traffic.judge(asked, 200, answer.raw).verdict == "ok"
    for wrong in ("x", answer.text[:4]):
        assert (
            traffic.judge(asked, 200, answer.raw.replace(answer.text.encode(), wrong.encode())).verdict
            == "wrong"
        )


def test_the_judge_notices_wrong_bills():
    def record(prompt=1000, cached=0, output=10, **changes):
        cost = f"{(prompt - cached) * 10 + cached + output * 40}e-7"
        counts = {"input_tokens": prompt, "cached_tokens": cached, "output_tokens": output}
        return counts | {"tenant": "agents", "cost": cost, "estimated": False} | changes

    result = traffic.Result("q1", "agents", "sampled text", Counts(1000, 48, 10), "ok")
    assert bills.problem_with(result, [record()]) is None
    wrong = [
        record(999),
        record(1001),
        record(cached=992),
        record(output=9),
        record(tenant="batch"),
        record(cost="0"),
    ]
    for records in ([], [record(), record()], *([each] for each in wrong)):
        assert bills.problem_with(result, records), records
    result.least_cached = 32
    assert bills.problem_with(result, [record(cached=32)]) is None
    assert bills.problem_with(result, [record(cached=16)])


@pytest.mark.parametrize(("killed_at", "problem"), [(100.5, None), (160, "was not billed")])
def test_a_kill_excuses_only_the_bills_of_the_requests_that_were_open(killed_at, problem):
    result = traffic.Result("q1", "agents", "sampled text", Counts(1000, 48, 10), "hung_up", seen_tokens=3)
    result.ended_at, result.replica = 100, SimpleNamespace(killed_at=killed_at)
    assert bills.problem_with(result, []) == problem
