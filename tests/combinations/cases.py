"""Draws one case from a seed: a deployment, a request, what goes wrong, and where the client hangs up."""

import random
from dataclasses import dataclass, field, replace

from tests.combinations.answers import GENERATE
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for

ENGINES = {"vllm": 8, "sglang": 6} | dict.fromkeys(
    ("vllm-push", "vllm-mooncake", "vllm-store", "trtllm", "llamacpp"), 1
)
MODELS = {
    "plain": {},
    "closes the final message": {"final_message": "closed"},
    "trims the final message": {"final_message": "trimmed"},
    "rewrites think blocks": {"final_message": "rewritten", "reasoning_tokens": 4},
    "shows reasoning": {"reasoning_parser": "shown", "reasoning_tokens": 2},
    "hides reasoning": {"reasoning_parser": "hidden", "reasoning_tokens": 2},
    "starts with a special token": {"special_token_at": 1},
}
QUIRKS = {
    "none": {},
    "sends several tokens an event": {"tokens_per_step": 3},
    "hides a token among others": {"tokens_per_step": 2, "special_token_at": 2},
    "has a penalty of its own": {"default_penalty": 1.5},
}
"""Of a server with a plain model."""
TOOL = {"name": "look", "description": "Look it up.", "parameters": {"type": "object"}}
FORCED_CALL = {
    CHAT: {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
    RESPONSES: {"tools": [{"type": "function", **TOOL}], "tool_choice": "required"},
    MESSAGES: {
        "tools": [{"name": "look", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any"},
    },
}
BEFORE_HEADERS = ("busy", "drop", "empty", "late_json")
ANYWHERE = ("reset", "reset", "eof", "error", "abort", "stall", "kill", "recomputed")
FOREVER = 10**6
_SENTENCE = "The harbour museum opens at nine. "


@dataclass(frozen=True)
class Strike:
    """A fault, or with the kind `hang_up` the moment at which the client leaves.

    It lets `skip` calls to engines of its role pass, and strikes the next `calls`. Every POST counts, so it
    can meet a slice, a slot's save, or a call that prepares a resume. A case's strikes come in turn.
    """

    kind: str
    role: str
    skip: int = 0
    calls: int = 1
    after_tokens: int | None = None


@dataclass(frozen=True)
class Case:
    seed: int = 0
    engine: str = "vllm"
    mode: str = "auto"
    """`auto`, `split`, `sliced`, `lent` if prefill answers, or `whole` for a pool of unsplit engines."""
    spares: bool = True
    """Whether each role has a second endpoint."""
    region: str = "none"
    """`home` and `away` are two regions. With `away`, the session's home is not the one that it enters by."""
    model: str = "plain"
    quirk: str = "none"
    path: str = CHAT
    stream: bool = True
    choices: int = 1
    prompts: int = 1
    warm: bool = False
    """Whether the session has had an earlier turn."""
    tokens: int = 12
    options: dict = field(default_factory=dict)
    strikes: tuple[Strike, ...] = ()
    patience: int = 1
    """What the short deadlines of a case with stalls are multiplied by."""

    @property
    def stalls(self):
        return any(strike.kind == "stall" for strike in self.strikes)

    @property
    def may_be_silent(self):
        """Whether a working engine can send nothing for the whole length of the answer."""
        return not self.stream or "tools" in self.options or "include_reasoning" in self.options

    @property
    def undisturbed(self):
        return replace(self, strikes=())

    def body(self, *, earlier=False):
        """`earlier` gives the session's previous turn, which the request's prompt starts with."""
        history = _SENTENCE * (900 if self.mode == "sliced" and not self.warm else 300)
        texts = [f"Story {number}. {history}" for number in range(self.prompts)]
        if not earlier:
            texts = [text + "When does it open?" for text in texts]
        body = body_for(self.path, texts if self.prompts > 1 else texts[0], self.tokens)
        if self.mode == "sliced" and (turns := {MESSAGES: "messages", RESPONSES: "input"}.get(self.path)):
            body[turns] = _as_turns(texts[0])  # These APIs may have to be sliced between turns.
        sampling = body.get("sampling_params", body)
        sampling |= self.options | ({"n": self.choices} if self.choices > 1 and not earlier else {})
        if earlier or not self.stream:
            body.pop("stream_options", None)
        return body | {"stream": self.stream and not earlier}


def _as_turns(text, size=2000):
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    return [{"role": "user", "content": piece} for piece in pieces]


def draw(seed):
    rng = random.Random(seed)
    engine = rng.choices(list(ENGINES), list(ENGINES.values()))[0]
    major = engine in ("vllm", "sglang")
    paths = [CHAT, CHAT, COMPLETIONS, *[MESSAGES, RESPONSES] * (engine != "trtllm")]
    path = rng.choice(paths + [GENERATE] * (engine == "sglang"))
    case = Case(
        seed=seed,
        engine=engine,
        mode=rng.choice(["auto", "auto", "split", *["whole", "sliced"] * major]),
        spares=rng.random() < 0.7,
        region=rng.choice(["none", "none", "home", "away"]),
        model=rng.choice(list(MODELS)) if major and rng.random() < 0.5 else "plain",
        path=path,
        stream=rng.random() < 0.75,
        choices=2 if path in (CHAT, COMPLETIONS) and rng.random() < 0.2 else 1,
        prompts=3 if major and path in (COMPLETIONS, GENERATE) and rng.random() < 0.3 else 1,
        warm=rng.random() < 0.4,
        tokens=rng.choice([12, 12, 20, 100]),
    )
    case = replace(case, options=_options(rng, case), strikes=_strikes(rng, case))
    has_quirk = engine == "vllm" and case.model == "plain" and rng.random() < 0.5
    case = replace(case, quirk=rng.choice(list(QUIRKS))) if has_quirk else case
    if (engine, case.mode) == ("vllm", "auto") and rng.random() < 0.4:
        strikes = (replace(each, role="prefill") if each.role == "decode" else each for each in case.strikes)
        return replace(case, mode="lent", strikes=tuple(strikes))
    if major and path in (CHAT, RESPONSES) and case.spares and rng.random() < 0.15:
        return replace(case, options=case.options | {"service_tier": "flex"})
    return case


def _options(rng, case):
    options = {"temperature": 0} if case.choices == 1 and rng.random() < 0.4 else {}
    if case.path in (CHAT, COMPLETIONS) and rng.random() < 0.6:
        options["stream_options"] = {"include_usage": True}
    if case.path in FORCED_CALL and rng.random() < 0.15:
        options |= FORCED_CALL[case.path]
    if case.model == "shows reasoning" and case.path in (CHAT, RESPONSES) and rng.random() < 0.5:
        options["include_reasoning"] = False
    return options


def _strikes(rng, case):
    strikes = []
    if rng.random() < 0.8:
        strikes.append(
            _fault(rng, case, rng.choice(["prefill", "decode", "decode"]), rng.choice([0, 0, 0, 1]))
        )
        if strikes[0].calls == 1 and rng.random() < 0.4:
            strikes.append(_fault(rng, case, "any", rng.randrange(6)))
    if rng.random() < (0.15 if strikes else 0.7):
        role = rng.choice(["prefill", "decode", "decode"])
        after_tokens = rng.choice([None, 1, 5, 9]) if role == "decode" else None
        skip = rng.randrange(5) if case.mode == "sliced" and role == "prefill" else 0
        strikes.append(Strike("hang_up", role, skip, 1, after_tokens))
    return tuple(strikes)


def _fault(rng, case, role, skip):
    calls = rng.choice([1, 1, 1, 1, 1, 2, FOREVER])
    if case.region != "none" and role != "any" and rng.random() < 0.25:
        return Strike("busy", role, skip, FOREVER)  # It makes the request spill to the other region.
    if rng.random() < 0.05:
        return Strike("misreport", role, skip)
    if rng.random() < (0.15 if role == "decode" else 0.4):
        return Strike(rng.choice(BEFORE_HEADERS), role, skip, calls)
    kind = rng.choice(ANYWHERE)
    after_tokens = rng.choice([None, 0, 1, 3, 6, 6, 9, 12] if role == "decode" else [None, None, 0, 1])
    return Strike(kind, role, skip, 1 if kind == "kill" else calls, after_tokens)
