"""Requests whose right answer and bill are known, and the verdict on what came back."""

import asyncio
import random
from dataclasses import dataclass

import aiohttp

from pdsim.engine import expected_prompt_tokens, expected_text
from tests.combinations import answers
from tests.combinations.answers import Counts
from tests.combinations.cases import FORCED_CALL
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for

TENANTS = {
    "agents": {"priority": 10, "tokens_per_minute": 10**9},
    "batch": {"priority": -10},
    "trial": {"requests_per_minute": 30},
}
"""Only `trial` sends more than its limit allows."""
POISON = "This request fails on every engine."
WEIGHTS = ("default", "upgraded")
"""An answer is right if all of it comes from one of these."""
HELD_BACK = "held-back tool call"
_TEMPLATE_TOKENS = 48
"""Enough for what a chat template and the tools put before the text."""


def key_of(tenant):
    return f"the-key-of-the-tenant-{tenant}"


@dataclass
class Question:
    id: str
    path: str
    body: dict
    tenant: str = "agents"
    session: str | None = None
    right: Counts = Counts()  # noqa: RUF009 - immutable
    """Its `cached` is an upper bound: the start of the prompt that an earlier request may have had too."""
    hang_up_s: float | None = None
    poisoned: bool = False
    is_held_back: bool = False
    key: str | None = None
    """In place of the tenant's usual one."""

    @property
    def kind(self):
        if self.is_held_back:
            return HELD_BACK
        if self.body.get("n"):
            return "several choices"
        sampling = "greedy" if "temperature" in self.body else "sampled"
        return f"{sampling} tool call" if "tools" in self.body else f"{sampling} text"

    def can_be_resumed(self, engine):
        """Whether docs/failures.md promises to resume it, while an engine is left."""
        continued = (COMPLETIONS, CHAT) if engine == "vllm" else (COMPLETIONS,)
        return self.kind.startswith("greedy") or (self.kind == "sampled text" and self.path in continued)

    def right_parts(self, weights):
        text = expected_text(self.path, self.body, weights=weights)
        parts = (
            {"tool": "look", "arguments": f'{{"text": "{text}"}}'} if "tools" in self.body else {"text": text}
        )
        return {(choice, kind): parts[kind] for choice in range(self.body.get("n", 1)) for kind in parts}


@dataclass
class Result:
    """What is kept of a request until the bills are read."""

    id: str
    tenant: str
    kind: str
    right: Counts
    verdict: str
    told: Counts | None = None
    seen_tokens: int = 0
    detail: str = ""
    replica: object = None
    began_under: str = ""
    ended_at: float = 0.0
    least_cached: int = 0
    """The hit that an engine really had, if nothing disturbed the request."""


def question(seed, number):
    rng = random.Random(f"{seed}/{number}")
    path, tokens = rng.choice([CHAT, CHAT, MESSAGES, RESPONSES, COMPLETIONS]), rng.randint(8, 40)
    session = str(rng.randrange(200)) if rng.random() < 0.8 else None
    history = f"Session {session}. " * rng.randint(10, 400) if session else ""
    poisoned = rng.random() < 0.002
    # One cold prompt in a hundred is long enough to be sliced.
    own = f"{number} is new. " * (1 if session else 16_000 if rng.random() < 0.01 else rng.randint(20, 200))
    body = body_for(path, history + own + POISON * poisoned, tokens)
    if rng.random() < 0.75:
        body["stream"] = True
        if path in FORCED_CALL and rng.random() < 0.5:
            body |= FORCED_CALL[path]
        if path in (CHAT, COMPLETIONS) and rng.random() < 0.7:
            body["stream_options"] = {"include_usage": True}
    if path in (CHAT, COMPLETIONS) and rng.random() < 0.05:
        body["n"] = 2
    elif rng.random() < 0.3:
        body["temperature"] = 0
    shared = len(history) // 4 + _TEMPLATE_TOKENS
    return Question(
        id=f"q{number}",
        path=path,
        body=body,
        tenant=rng.choices(list(TENANTS), [60, 37, 3])[0],
        session=session,
        right=Counts(expected_prompt_tokens(path, body), shared, tokens * body.get("n", 1)),
        hang_up_s=rng.uniform(0.005, 0.3) if rng.random() < 0.03 else None,
        poisoned=poisoned,
    )


def long_tool_call(number):
    """It is sampled, so it cannot be resumed if it is cut. The model ends it after 64 tokens."""
    name = f"long-call-{number}"
    body = body_for(CHAT, name, 4000, stream=True, **FORCED_CALL[CHAT])
    right = Counts(expected_prompt_tokens(CHAT, body), _TEMPLATE_TOKENS, 64)
    return Question(name, CHAT, body, right=right, is_held_back=True)


def resumable_streams(number):
    """One that can be continued, and those that must be replayed."""
    kinds = [(COMPLETIONS, {}), *((path, {"temperature": 0}) for path in (MESSAGES, RESPONSES))]
    kinds.append((CHAT, {"temperature": 0, **FORCED_CALL[CHAT]}))
    for position, (path, fields) in enumerate(kinds):
        name = f"cut-{number}-{position}"
        body = body_for(path, f"{name} is to be cut. " * 40, 24, stream=True, **fields)
        yield Question(
            name, path, body, right=Counts(expected_prompt_tokens(path, body), _TEMPLATE_TOKENS, 24)
        )


def with_key(key, number):
    body = body_for(CHAT, name := f"new-key-{number}", 8)
    right = Counts(expected_prompt_tokens(CHAT, body), _TEMPLATE_TOKENS, 8)
    return Question(name, CHAT, body, right=right, key=key)


async def ask(http, url, asked, patience_s):
    headers = {"authorization": f"Bearer {asked.key or key_of(asked.tenant)}", "x-request-id": asked.id}
    headers |= {"x-session-affinity": asked.session} if asked.session else {}
    status, raw, ending = None, b"", None
    try:
        async with (
            asyncio.timeout(asked.hang_up_s or patience_s),
            http.post(url + asked.path, json=asked.body, headers=headers) as response,
        ):
            status = response.status
            async for data in response.content.iter_any():
                raw += data
    except TimeoutError:
        ending = "hung_up" if asked.hang_up_s else "hung"
    except aiohttp.ClientError:
        ending = "disconnected"
    return judge(asked, status, raw, ending)


def judge(asked, status, raw, ending=None):
    """`ending` is the verdict on a request that was not read to its end, unless its text is wrong."""
    result = Result(asked.id, asked.tenant, asked.kind, asked.right, "wrong", detail=f"{status} {raw[-300:]}")
    stream = status == 200 and bool(asked.body.get("stream"))
    try:
        said = answers.Said() if ending and not stream else answers.read(asked.path, raw, stream=stream)
    except answers.Malformed:
        return result
    rights = (answers.Said(asked.right_parts(weights)) for weights in WEIGHTS)
    if right := next(filter(said.is_start_of, rights), None):
        result.verdict = ending or _verdict(asked, status, said, right)
    result.told, result.seen_tokens = said.counts, said.visible_tokens
    if result.verdict == "ok":
        result.detail = ""
    return result


def _verdict(asked, status, said, right):
    if status == 429 and asked.tenant == "trial":
        return "over_its_limit"
    if not said.error:
        return "ok" if said.parts == right.parts and said.finishes else "wrong"
    if asked.poisoned:
        return "poisoned"
    return "unresumable" if said.parts else "failed"
