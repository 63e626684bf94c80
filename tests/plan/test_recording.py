"""What `--record` writes, and what pdsim makes of it."""

import base64
import gzip
import json
import random

import pytest

from pdproxy.billing.trace import Entry
from pdproxy.routing.prompts import fingerprints
from pdsim.plan.traffic import busiest
from pdsim.workloads import WorkloadError, open_workload
from pdsim.workloads.recorded import recorded_workload
from tests.sim.legs import COMPLETIONS, body_for
from tests.support.rig import Rig


def played(workload, load=1):
    return [turn.request for user in workload.users(load, 1) for turn in user]


def shared_blocks(one, other):
    return len(set(one.block_ids()) & set(other.block_ids()))


async def record(file, **settings):
    opening = "Top secret words. " * 500
    headers = {"x-api-key": "key", "x-session-affinity": "secret-session"}
    async with Rig(record=file, tenants={"secret-tenant": {"keys": "key"}}, **settings) as rig:
        for text in (opening, opening + "More secrets. " * 300, "Unrelated secret. " * 500):
            await rig.post(COMPLETIONS, body_for(COMPLETIONS, text, stream=True), headers)
    return rig.reports


async def test_a_recording_keeps_lengths_and_shared_prefixes_and_no_text(tmp_path):
    reports = await record(file := tmp_path / "trace.jsonl")
    assert "secret" not in file.read_text().lower() and "127.0.0.1" not in file.read_text()
    entry = json.loads(file.read_text().splitlines()[0])
    assert reports[0].prompt.chain[:8] not in base64.b64decode(entry["blocks"])
    assert entry["session"] not in (None, reports[0].session)
    first, second, third = requests = played(open_workload(str(file)))
    assert [(r.input_tokens, r.output_tokens) for r in requests] == [(r.usage.prompt, 6) for r in reports]
    assert shared_blocks(first, second) * 64 == pytest.approx(reports[1].usage.cached, rel=0.15)
    assert shared_blocks(first, third) == 0


async def test_only_recordings_with_one_salt_share_ids(tmp_path):
    for salt in ("one", "one", "two"):
        await record(tmp_path / "trace", record_salt=salt)
    firsts = [json.loads(line)["blocks"] for line in (tmp_path / "trace").read_text().splitlines()[::3]]
    assert firsts[0] == firsts[1] != firsts[2]


def conversations(count, *, sessions):
    """Three turns each, behind one system prompt."""
    rng, entries = random.Random(1), []
    for number in range(count):
        text = b"s" * 8000
        for turn in range(3):
            text += rng.randbytes(6000)
            entry = Entry(pdproxy_trace=1, arrived_at=number + 10 * turn, input_tokens=len(text) // 4)
            entry.size_bytes, entry.blocks = len(text), fingerprints(b"", text)
            entry.session, entry.output_tokens = str(number) if sessions else None, 1 + number
            entries.append(entry)
    return entries


@pytest.mark.parametrize("sessions", [True, False])
def test_more_load_is_more_conversations_that_share_only_the_system_prompt(sessions):
    workload = recorded_workload("", conversations(100, sessions=sessions))
    original, copy = [r for r in played(workload, 2) if r.output_tokens == 7 and r.input_tokens == 6500]
    assert shared_blocks(original, copy) * 64 == pytest.approx(2000, rel=0.15)
    half = [request.output_tokens for request in played(workload, 0.5)]
    assert len(half) == pytest.approx(150, rel=0.25)
    assert {half.count(number) for number in half} == {3}


def test_the_busiest_stretch_has_the_peak_after_its_warm_up():
    times = sorted([*range(0, 1000, 10), *range(600, 660)])
    stretch = busiest([Entry(pdproxy_trace=1, arrived_at=at, input_tokens=1) for at in times], 100)
    assert 560 <= stretch[0].arrived_at <= 580 and 659 <= stretch[-1].arrived_at < 680


def test_a_torn_line_is_passed_over_and_a_later_version_is_not(tmp_path):
    line = b'{"pdproxy_trace":1,"arrived_at":5,"input_tokens":9.0,"added_later":true}\r\n'
    (file := tmp_path / "trace.gz").write_bytes(gzip.compress(line + line[:30] + b"\n" + line + line[:9]))
    assert len(played(open_workload(str(file)))) == 2
    file.write_bytes(line + line.replace(b":1,", b":2,"))
    with pytest.raises(WorkloadError, match=r"line 2.*pdproxy_trace"):
        open_workload(str(file))
