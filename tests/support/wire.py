"""Hand-made engine output, for faults that the simulated engines would never produce by themselves."""

import json

DONE = b"data: [DONE]\n\n"


def event(payload):
    return b"data: " + json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode() + b"\n\n"


def chunk(text=None, finish=None, *, delta=None, id="c1", **more):
    delta = delta or ({} if text is None else {"content": text})
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return event({"id": id, "object": "chat.completion.chunk", "created": 1, "choices": [choice], **more})


def usage(prompt=1000, cached=1000, output=20):
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return counts | {
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": 7},
    }


def usage_chunk(**counts):
    return event({"id": "c1", "choices": [], "usage": usage(**counts)})
