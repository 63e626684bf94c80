"""Requests whose right answer is known, and the verdict on what came back."""

import asyncio
import random
from dataclasses import dataclass

from pdproxy.apis import APIS
from pdproxy.apis.usage import Usage
from pdsim.engine import expected_prompt_tokens, expected_text
from tests.proxy.test_resume import FORCED_CALL, tool_call
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Answer, body_for

HANG_S = 90
TOOL_CALL_SHARE, GREEDY_SHARE, STREAM_SHARE, HANG_UP_SHARE = 0.6, 0.3, 0.8, 0.03


@dataclass
class Question:
    path: str
    body: dict
    session: str
    tokens: int
    hang_up_s: float | None

    @property
    def kind(self):
        return ("tool call" if "tools" in self.body else "text") + (
            ", greedy" if "temperature" in self.body else ""
        )


def question(seed, number):
    rng = random.Random(f"{seed}/{number}")
    path, session, tokens = (
        rng.choice([CHAT, CHAT, MESSAGES, RESPONSES, COMPLETIONS]),
        rng.randrange(200),
        rng.randint(8, 40),
    )
    body = body_for(path, f"Session {session}. " * rng.randint(10, 100) + f"Question {number}.", tokens)
    if path in FORCED_CALL and rng.random() < TOOL_CALL_SHARE:
        body |= FORCED_CALL[path]
    if rng.random() < GREEDY_SHARE:
        body["temperature"] = 0
    if rng.random() < STREAM_SHARE:
        body["stream"] = True
        if path in (CHAT, COMPLETIONS):
            body["stream_options"] = {"include_usage": True}
    elif "tools" in body:
        del body["tools"], body["tool_choice"]
    hang_up_s = rng.uniform(0, 0.3) if rng.random() < HANG_UP_SHARE else None
    return Question(path, body, str(session), tokens, hang_up_s)


async def ask(http, url, asked):
    """The verdict. Raises ClientError if the replica's connection failed."""
    try:
        async with asyncio.timeout(asked.hang_up_s or HANG_S):
            headers = {"x-session-affinity": asked.session, "x-request-id": asked.kind}
            async with http.post(url + asked.path, json=asked.body, headers=headers) as response:
                answer = Answer(response.status, await response.read())
    except TimeoutError:
        return "hung_up" if asked.hang_up_s else "hung"
    return judge(asked, answer)


def judge(asked, answer):
    if answer.status != 200:
        return "failed"
    payloads = answer.events if asked.body.get("stream") else [answer.json]
    right = expected_text(asked.path, asked.body)
    got = answer.text
    if "tools" in asked.body:
        right, got = f'{{"text": "{right}"}}', tool_call(answer)[1]
    if error := payloads[-1].get("error"):
        if not right.startswith(got):
            return "wrong"
        return "unresumable" if "mid-answer" in error["message"] else "failed"
    api, usage = APIS[asked.path], Usage()
    for found in filter(None, map(api.find_usage, payloads)):
        usage = usage.updated(api.read_usage(found))
    prompt = expected_prompt_tokens(asked.path, asked.body)
    # Every prompt ends in a question of its own, so a full hit is decode's claim and not prefill's.
    honest = (usage.prompt, usage.output) == (prompt, asked.tokens) and (usage.cached or 0) < prompt
    return "ok" if got == right and honest else "wrong"
