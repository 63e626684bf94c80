"""What must hold for every case. Each check yields a sentence for each rule that was broken."""

import asyncio
from collections import Counter
from dataclasses import replace

from tests.combinations import answers
from tests.combinations.answers import Counts, Malformed
from tests.combinations.play import play

_PRIVATE = (b"127.0.0.1", b"kv_transfer_params", b"bootstrap_", b"disaggregated_params")
_ESTIMATE_SLACK = 0.15
"""How far a count may be off, as a share of the prompt, where no engine could report it."""
_TOOL_CALL_TOKENS = 10
"""A simulated engine does not count the JSON round a tool's argument, but an estimate from the text does."""


async def check(case):
    """The rules that the case broke, and the paths through the proxy that it took."""
    seen = await play(case)
    right = seen.right_counts._replace(cached=0)
    if case.warm:  # What is cached depends on routing, so only a second run can tell.
        twin = await play(case.undisturbed) if seen.strikes else seen
        right = right._replace(cached=_billed(twin).cached if twin.records else 0)
    sentences = list(broken(case, seen, right))
    if (
        case.stalls
        and case.patience == 1
        and [each.partition(":")[0] for each in sentences] == ["needless error"]
    ):
        # Its short deadlines may also pass because the machine is busy, so it gets one more try.
        return await check(replace(case, patience=5))
    return sentences, seen.features | {_outcome(seen)}


async def check_all(cases, at_once=4, on_checked=lambda case, sentences: None):
    """The cases that broke a rule, each with its sentences, and how many cases took each path."""
    failures, features, waiting = [], Counter(), iter(cases)

    async def work():
        for case in waiting:
            sentences, taken = await check(case)
            features.update(taken)
            on_checked(case, sentences)
            if sentences:
                failures.append((case, sentences))

    await asyncio.gather(*(work() for _ in range(at_once)))
    return failures, features


def _outcome(seen):
    if seen.ending != "complete":
        return seen.ending.replace("_", " ")
    return "failed cleanly" if seen.status != 200 or b'"error":{' in seen.raw else "answered"


def broken(case, seen, right):
    if seen.held:
        yield f"leak: still held are {sorted(seen.held)}"
    if seen.ending in ("hung", "cut"):
        yield f"{seen.ending}: the request did not end cleanly within its deadlines"
        return
    yield from (f"private: the client saw {word}" for word in _PRIVATE if word in seen.raw)
    try:
        said = _said(case, seen)
    except Malformed as problem:
        yield f"malformed: {problem}"
        return
    yield from _check_answer(case, seen, said)
    if len(seen.records) != 1:
        yield f"bill: the request has {len(seen.records)} usage records"
    elif seen.records[0]["outcome"] == "internal_error":
        yield "crash: the outcome is internal_error"
    elif seen.ending == "hung_up" or said.error:
        yield from _check_partial_bill(case, seen, said, right)
    else:
        yield from _check_whole_bill(case, seen, said, right)


def _said(case, seen):
    if seen.ending == "hung_up" and not (case.stream and seen.status == 200):
        return answers.Said()
    return answers.read(case.path, seen.raw, stream=case.stream and seen.status == 200)


def _check_answer(case, seen, said):
    if not said.is_start_of(seen.right):
        yield f"wrong text: {dict(said.parts)} for {dict(seen.right.parts)}"
    elif seen.ending == "hung_up":
        return
    elif said.error or seen.status != 200:
        if not (said.error and said.error.get("message")) or 400 <= seen.status < 429:
            yield f"unclean error: status {seen.status} with {seen.raw[-200:]}"
        if _must_succeed(case, seen, said):
            yield f"needless error: {said.error}"
    elif (said.parts, said.finishes) != (seen.right.parts, seen.right.finishes):
        yield f"cut answer: {dict(said.parts)} with the finish {said.finishes} came as a success"


def _must_succeed(case, seen, said):
    """One fault is hidden if there is a spare, unless it breaks a stream that cannot be resumed."""
    if not seen.strikes:
        return True
    if len(seen.strikes) > 1 or not case.spares:
        return False
    if case.choices * case.prompts > 1:  # Even an event for a token without text commits such a stream.
        return b'"choices":' not in seen.raw and not said.parts
    replayable = case.options.get("temperature") == 0
    on_decode = seen.strikes[0].role == "decode"
    return not said.parts or (replayable and on_decode and case.path != answers.GENERATE)


def _billed(seen):
    record = seen.records[0]
    return Counts(record["input_tokens"], record["cached_tokens"], record["output_tokens"])


def _true_hit(case, right):
    """vLLM reports only one prompt's hit for a whole batch. An estimate may credit the hits of them all."""
    return right.cached * (case.prompts if case.engine == "vllm" else 1)


def _check_whole_bill(case, seen, said, right):
    billed, slack = _billed(seen), _ESTIMATE_SLACK * right.prompt
    # An engine that dies takes its count of cached tokens with it, and one that lies has given no count.
    cached_slack = slack if case.warm and seen.strikes else 0
    most_cached = _true_hit(case, right) + slack if cached_slack else right.cached
    estimated = seen.records[0]["estimated"] and seen.strikes
    prompt_slack, output_slack = (slack, _TOOL_CALL_TOKENS) if estimated else (0, 0)
    if (
        abs(billed.prompt - right.prompt) > prompt_slack
        or not right.cached - cached_slack <= billed.cached <= most_cached
        or abs(billed.output - right.output) > output_slack
    ):
        yield f"bill: {billed}, where the undisturbed bill is {right}"
    if said.counts and said.counts != billed and not seen.records[0]["estimated"]:
        yield f"bill: {billed}, but the client was told {said.counts}"


def _shows_its_work(case):
    """The region that bills can read the counters of the engines that serve."""
    return case.region != "away" and case.engine.startswith(("vllm", "sglang"))


def _check_partial_bill(case, seen, said, right):
    """Work that was done for the client is billed, and our own failures cost it nothing."""
    billed, slack = _billed(seen), _ESTIMATE_SLACK * right.prompt
    if billed.prompt > right.prompt + slack or billed.output > right.output + _TOOL_CALL_TOKENS:
        yield f"bill: {billed} for a part of a request whose whole bill is {right}"
    elif billed.cached > _true_hit(case, right) + slack:
        yield f"bill: {billed} has cached tokens that {right} has not"
    elif said.parts and (billed.prompt < right.prompt - slack or billed.output < said.visible_tokens):
        yield f"bill: {billed}, after {said.visible_tokens} tokens of an answer whose whole bill is {right}"
    elif seen.ending == "hung_up" and len(seen.strikes) == 1:
        computed = min(seen.computed_tokens, right.prompt - right.cached)
        if billed.prompt - billed.cached < computed - slack:
            yield f"bill: {billed} for a client that left after {computed} prompt tokens were computed"
        elif _shows_its_work(case) and billed.prompt and not seen.computed_tokens:
            yield f"bill: {billed} for a client that left before any engine had begun"
    elif seen.status != 200 and said.error and any(billed):
        yield f"bill: {billed} for a request that failed and gave the client nothing"
