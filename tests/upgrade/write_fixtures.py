"""Has the last release write the folder that is named after it: `python -m tests.upgrade.write_fixtures`.

They are kept, so that a checkout without that commit can still be tested against them.
"""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pdsim.engine import SimEngine
from tests.upgrade.observed import CONVERSATIONS, LOAD_CONFIGS, converse, dump_redis, interface, kept
from tests.upgrade.site import FIXTURES, Site, conversation, importing, unpack_release

READ_PROFILES = """
import json, pathlib, sys
from pdsim.plan.profiles import read_profile

files = sorted(pathlib.Path(sys.argv[1]).glob("*.yaml"))
print(json.dumps({file.name: read_profile(file).model_dump() for file in files}))
"""


def run(source, *words):
    return json.loads(subprocess.check_output([sys.executable, *words], **importing(source)))


async def store_and_edit(released, folder):
    """Stores a chain of responses, adds an endpoint and drains another."""
    async with Site(folder) as site, SimEngine("vllm", "decode") as added:
        replica, chain = await site.start_replica(released), {"ids": [], "items": []}
        for text in ("Name a river, naïve and 長い.", "How long is it?", "And how deep?"):
            await replica.extend(chain, text)
        await replica.admin("/admin/endpoints", {"url": added.url, "role": "decode", "group": "canary"})
        await replica.admin("/admin/drain", {"url": site.decodes[1].url})
        found = {"chain": chain, "shown": await kept(replica, chain)}
        await replica.stop()
        found["engines"] = [engine.url for engine in [*site.prefills, *site.decodes, added]]
        return found | {"redis": dump_redis(site.redis.client)}


async def write(folder):
    released = unpack_release(folder / "released")
    async with Site(folder) as site:
        replica = await site.start_replica(released, "--disaggregate", "always")
        await converse(replica)
        found = {"interface": await interface(replica)}
        await replica.stop()
        found["redis"] = dump_redis(site.redis.client)
        found["engines"] = [engine.url for engine in site.prefills + site.decodes]
        found["prefills"] = [site.prefills_that_saw(conversation(number)[1]) for number in CONVERSATIONS]
    for name in ("usage.jsonl", "recording.jsonl"):
        shutil.copy(folder / name, FIXTURES)
    found["kept"] = await store_and_edit(released, folder)
    shutil.copytree(released / "config/profiles", FIXTURES / "profiles", dirs_exist_ok=True)
    (FIXTURES / "configs").mkdir(exist_ok=True)
    for file in [*released.glob("config/*.yaml"), *released.glob("config/engines/*.yaml")]:
        if file.name != "alerts.yaml":
            shutil.copy(file, FIXTURES / "configs")
    found["configs"] = run(released, "-c", LOAD_CONFIGS, FIXTURES / "configs")
    found["profiles"] = run(released, "-c", READ_PROFILES, FIXTURES / "profiles")
    found["usage"] = run(released, "-m", "pdproxy", "usage", FIXTURES / "usage.jsonl", "--format", "json")
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in found.items())
    (FIXTURES / "found.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(write(Path(scratch)))
