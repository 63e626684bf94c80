"""Replicas of the last release and of today's code, as processes with one config file and one Redis."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from pdsim.engine import expected_text
from tests.replicas.processes import Client, Fleet, eventually, logged, running
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Answer, body_for
from tests.support.redis import RedisServer

RELEASED_COMMIT = "5f5e9b4"
CHECKOUT = Path(__file__).parents[2]
FIXTURES = Path(__file__).with_name("0.1.0")
PATHS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)


def unpack_release(folder, commit=RELEASED_COMMIT):
    """The released source in `folder`, or None if this checkout lacks its commit."""
    command = ["git", "archive", commit, "pdproxy", "sim", "config"]
    try:
        archive = subprocess.run(command, cwd=CHECKOUT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def importing(source):
    """Options that make a process import pdproxy and pdsim from `source`."""
    return {"cwd": source, "env": os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{source / 'sim'}"}}


def conversation(number, turn=0):
    """Each has its own API, session and prompt, and a prompt grows with its turns."""
    text = f"Conversation {number}, naïve and 長い. " * 150 + "And then? " * 40 * turn
    return PATHS[number % len(PATHS)], text, f"session-{number}"


class Replica(Client):
    async def send(self, path, text, session=None, key="acme-key", **fields):
        """Returns the answer, having checked it unless it is a refusal."""
        body = body_for(path, text, **fields)
        headers = {"x-api-key": key} | ({"x-session-id": session} if session else {})
        async with self.http.post(self.url + path, json=body, headers=headers) as response:
            answer = Answer(response.status, await response.read())
        assert answer.status == 429 or (answer.status, answer.text) == (200, expected_text(path, body))
        return answer

    async def admin(self, path):
        async with self.http.get(self.admin_url + path) as response:
            return await response.text()

    async def totals(self):
        return json.loads(await self.admin("/admin/usage?from=2000-01-01&to=2999-01-01"))["totals"]

    async def stop(self):
        self.process.terminate()
        assert await self.process.wait() == 0


class Site(Fleet):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    async def __aenter__(self):
        self.redis = self.enter_context(RedisServer())
        await self.open(prefills=4, decodes=4)
        return self

    async def start_replica(self, source, *flags):
        """Every replica appends to the same usage file and recording."""
        words = ["--config", FIXTURES / "pdproxy.yaml", "--redis-url", self.redis.url, *flags]
        words += ["--usage-file", self.folder / "usage.jsonl", "--record", self.folder / "recording.jsonl"]
        for engine in self.prefills + self.decodes:
            words += [f"--{engine.role}", engine.url]
        command = running(sys.executable, "-m", "pdproxy", "serve", *words, **importing(source))
        process = await self.enter_async_context(command)

        async def listening():
            assert process.returncode is None
            return bool(logged(process, "listening"))

        await eventually(listening)
        (ports,) = logged(process, "listening")
        replica = Replica(self.http, *(f"http://127.0.0.1:{ports[name]}" for name in ("port", "admin_port")))
        replica.process = process
        await eventually(replica.ready)
        return replica

    def prefills_that_saw(self, text):
        start = json.dumps(text[:16])[1:-1].encode()
        return [
            n for n, engine in enumerate(self.prefills) if any(start in each.raw for each in engine.requests)
        ]


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]
