"""What version 0.1.0 stored opens whole, and what it showed is still shown."""

import datetime
import json
import re
import time

from pdsim.workloads import open_workload
from tests.replicas.processes import eventually
from tests.upgrade.observed import CONVERSATIONS, LOAD_CONFIGS, converse, interface
from tests.upgrade.site import CHECKOUT, FIXTURES, Site, conversation, read_lines
from tests.upgrade.write_fixtures import READ_PROFILES, run

FOUND = json.loads((FIXTURES / "found.json").read_text())


def like(old, new):
    """`new`, without the fields that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: like(old[name], item) for name, item in new.items() if name in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(like, old, new))
    return new


def test_config_files_mean_the_same():
    assert run(CHECKOUT, "-c", LOAD_CONFIGS, FIXTURES / "configs") == FOUND["configs"]


def test_profiles_mean_the_same():
    today = run(CHECKOUT, "-c", READ_PROFILES, FIXTURES / "profiles")
    assert like(FOUND["profiles"], today) == FOUND["profiles"]


def test_the_usage_file_adds_up_the_same():
    today = run(CHECKOUT, "-m", "pdproxy", "usage", FIXTURES / "usage.jsonl", "--format", "json")
    assert like(FOUND["usage"], today) == FOUND["usage"]


def test_the_recording_opens_with_every_request():
    recorded = read_lines(FIXTURES / "recording.jsonl")
    workload = open_workload(str(FIXTURES / "recording.jsonl"))
    played = [turn.request for _, user in zip(recorded, workload.users(1.0, 1)) for turn in user]  # noqa: B905
    assert sorted(each.input_tokens for each in played) == sorted(each["input_tokens"] for each in recorded)


async def test_the_same_requests_get_the_same_fingerprints_and_show_under_the_same_names(tmp_path):
    async with Site(tmp_path) as site:
        replica = await site.start_replica(CHECKOUT, "--disaggregate", "always")
        await converse(replica)
        assert set(FOUND["interface"]) - set(await interface(replica)) == set()
        await replica.stop()

    def identities(folder):
        lines = read_lines(folder / "recording.jsonl")
        return sorted((each["session"], each["tenant"], each["blocks"], each["size_bytes"]) for each in lines)

    assert identities(tmp_path) == identities(FIXTURES)


async def test_sessions_caches_and_totals_are_taken_over_from_its_redis(tmp_path):
    async with Site(tmp_path) as site:
        # The ports have five digits then and now, so the lengths inside the stored values stay right.
        moved = dict(zip(FOUND["engines"], [each.url for each in site.prefills + site.decodes], strict=True))
        (stored,) = FOUND["usage"]["totals"]
        moved[f":{stored['day']}"] = f":{datetime.datetime.now(datetime.UTC).date()}"
        old = re.compile("|".join(map(re.escape, moved)))
        for command in FOUND["redis"]:
            words = [old.sub(lambda match: moved[match[0]], word).encode("latin-1") for word in command]
            if words[1].endswith(b":endpoints"):  # Any version drops those that were last used an hour ago.
                words[2::2] = [int(1000 * time.time())] * len(words[2::2])
            site.redis.client.execute_command(*words)
        replica = await site.start_replica(CHECKOUT, "--disaggregate", "always")
        (totals,) = await replica.totals()
        assert like(stored, totals) | {"day": stored["day"]} == stored

        assert len({prefill for (prefill,) in FOUND["prefills"]}) > 1
        for number in reversed(CONVERSATIONS):
            path, text, session = conversation(number, turn=2)
            if number % 3:  # Only its prompt tells where it belongs.
                session = None
            else:  # Only its session does.
                text = f"Another topic {number:2}."
            await replica.send(path, text, session)
            await eventually(replica.booked, 0)
            assert site.prefills_that_saw(text) == FOUND["prefills"][number]
