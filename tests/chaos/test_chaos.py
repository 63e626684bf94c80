"""A short chaos run, with each fault once."""

from tests.chaos import run, traffic
from tests.sim.legs import Answer
from tests.support.rig import Rig


async def test_no_fault_gives_a_wrong_answer_a_hang_a_failure_or_a_leak(monkeypatch):
    monkeypatch.setattr(run, "CLIENTS", 8)
    async with run.Chaos("vllm", seed=1) as chaos:
        await chaos.open()
        await chaos.play(300, tuple(dict.fromkeys(run.FAULTS)))
        assert [chaos.verdicts[verdict] for verdict in run.MUST_BE_ZERO] == [0] * 4, str(chaos.failures())
        assert chaos.verdicts["ok"] > 200


async def test_the_judge_notices_wrong_text_and_a_wrong_bill():
    asked = traffic.Question(traffic.CHAT, traffic.body_for(traffic.CHAT), "", 6, None)
    async with Rig() as rig:
        answer = await rig.post(asked.path, asked.body)
    assert traffic.judge(asked, answer) == "ok"
    for good, bad in ((answer.text.encode(), b"x"), (b'"cached_tokens":0', b'"cached_tokens":999')):
        assert traffic.judge(asked, Answer(200, answer.raw.replace(good, bad))) == "wrong"
