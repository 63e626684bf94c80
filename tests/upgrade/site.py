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

RELEASED, RELEASED_COMMIT = "0.2.0", "5f5e9b4"
CHECKOUT = Path(__file__).parents[2]
FIXTURES = Path(__file__).with_name(RELEASED)
PATHS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
ACME = {"x-api-key": "acme-key"}


def unpack_release(folder):
    """The released source in `folder`, or None if this checkout lacks its commit."""
    command = ["git", "archive", RELEASED_COMMIT, "pdproxy", "sim", "config"]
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

    async def extend(self, chain, text):
        """Sends only `text` and the id of the chain's last response, and checks the answer to the whole."""
        turn = [{"role": "user", "content": text}]
        body = body_for(RESPONSES, turn, instructions="Be brief.")
        last = {"previous_response_id": chain["ids"][-1]} if chain["ids"] else {}
        async with self.http.post(self.url + RESPONSES, json=body | last, headers=ACME) as response:
            answer = Answer(response.status, await response.read())
        whole = body | {"input": chain["items"] + turn}
        assert (answer.status, answer.text) == (200, expected_text(RESPONSES, whole))
        chain["ids"].append(answer.json["id"])
        chain["items"] += turn + answer.json["output"]

    async def stored(self, path):
        async with self.http.get(f"{self.url}{RESPONSES}/{path}", headers=ACME) as response:
            assert response.status == 200
            return await response.json()

    async def admin(self, path, change=None):
        method = "POST" if change else "GET"
        async with self.http.request(method, self.admin_url + path, json=change) as response:
            assert response.ok
            return await response.text()

    async def totals(self):
        return json.loads(await self.admin("/admin/usage?from=2000-01-01&to=2999-01-01"))["totals"]

    async def stop(self):
        self.process.terminate()
        assert await self.process.wait() == 0


class Site(Fleet):
    def __init__(self, folder, fixtures=FIXTURES):
        super().__init__()
        self.folder, self.config = folder, fixtures / "pdproxy.yaml"

    async def __aenter__(self):
        self.redis = self.enter_context(RedisServer())
        await self.open(prefills=4, decodes=4)
        return self

    async def start_replica(self, source, *flags):
        """Every replica appends to the same usage file and recording."""
        words = ["--config", self.config, "--redis-url", self.redis.url, *flags]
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
