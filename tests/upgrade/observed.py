"""What a replica shows and stores, in a form in which two versions can be compared."""

import asyncio
import json
import re
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.replicas.processes import eventually, logged
from tests.upgrade.site import conversation

CONVERSATIONS = range(12)
LOAD_CONFIGS = """
import json, os, pathlib, sys
from pdproxy import config

os.environ.update(PRODUCT_KEY="a", ACME_KEY="b", TRIAL_KEY="c", REGION_KEY="k" * 16)
found = {}
for file in sorted(pathlib.Path(sys.argv[1]).glob("*.yaml")):
    flags = {"regions": {"region": "eu"}, "tenants": {"start_empty": True}}.get(file.stem, {})
    settings = config.load(flags, file)
    found[file.name] = json.loads(settings.model_dump_json(exclude_unset=True))
print(json.dumps(found))
"""
"""A program that prints what it read from each config file in a folder."""


async def converse(replica):
    for turn in range(2):
        turns = (replica.send(*conversation(number, turn), stream=bool(turn)) for number in CONVERSATIONS)
        await asyncio.gather(*turns)

    async def counted():
        return sum(row["requests"] for row in await replica.totals())

    await eventually(counted, 2 * len(CONVERSATIONS))


def field_paths(value, path=""):
    if isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}/{name}"
            yield from field_paths(item, f"{path}/{name}")
    elif isinstance(value, list):
        for item in value:
            yield from field_paths(item, path)


async def interface(replica):
    """The metrics with their labels, and the JSON fields of the admin routes and of a request's log line."""

    async def all_logged():
        return len(logged(replica.process, "request")) >= 2 * len(CONVERSATIONS)

    await eventually(all_logged)
    names = {f"log {path}" for path in field_paths(logged(replica.process, "request"))}
    for route in ("/admin/state", "/admin/activity", "/admin/usage"):
        names |= {f"{route} {path}" for path in field_paths(json.loads(await replica.admin(route)))}
    for family in text_string_to_metric_families(await replica.admin("/metrics")):
        names.add(f"{family.type} {family.name}")
        names |= {f"{each.name} {{{','.join(sorted(each.labels))}}}" for each in family.samples}
    return sorted(names)


async def kept(replica, chain):
    """What a replica shows of a chain of stored responses, and of the endpoints that the admin API edits."""
    return {
        "responses": [await replica.stored(each) for each in chain["ids"]],
        "inputs": [await replica.stored(f"{each}/input_items") for each in chain["ids"]],
        "endpoints": [
            [each["role"], each["group"], each["draining"]] for each in (await replica.state())["endpoints"]
        ],
    }


def load_redis(client, commands, moved):
    """Writes a dump again, with the texts in `moved` replaced, and as if it had just been in use."""
    old = re.compile("|".join(map(re.escape, moved)))
    for command in commands:
        words = [old.sub(lambda match: moved[match[0]], word).encode("latin-1") for word in command]
        if ticks_per_s := {b"endpoints": 1000, b"order": 1_000_000}.get(words[1].rpartition(b":")[2]):
            words[2::2] = [int(ticks_per_s * time.time())] * len(words[2::2])
        client.execute_command(*words)


def dump_redis(client):
    """Every key, as the command that would write it again. Bytes are held as Latin-1 text."""
    commands = []
    for key in sorted(client.keys()):
        if client.type(key) == b"hash":
            words = [b"HSET", key, *(word for pair in client.hgetall(key).items() for word in pair)]
        elif client.type(key) == b"string":
            words = [b"SET", key, client.get(key)]
        else:
            members = client.zrange(key, 0, -1, withscores=True)
            words = [b"ZADD", key, *(word for name, score in members for word in (b"%f" % score, name))]
        commands.append([word.decode("latin-1") for word in words])
    return commands
