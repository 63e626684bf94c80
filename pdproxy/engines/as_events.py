"""An unstreamed answer, as the stream that a client asked for."""

from pdproxy.apis import sse
from pdproxy.apis.answer import SHAPE_ERRORS, malformed
from pdproxy.apis.body import Body
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import dumps


def as_events(answer: Json, request: Body) -> bytes:
    """Raises EngineError if the answer is not in shape."""
    if "meta_info" in answer:  # The events of /generate have the shape of its answer.
        return sse.frame(dumps(answer)) + sse.DONE
    try:
        head = {key: value for key, value in answer.items() if key not in ("choices", "usage")}
        if head.get("object") == "chat.completion":
            head["object"] = "chat.completion.chunk"
        chunks = [head | {"choices": [part]} for choice in answer["choices"] for part in _parts(choice)]
    except SHAPE_ERRORS as error:
        raise malformed(error) from error
    if request.child("stream_options").flag("include_usage"):
        chunks.append(head | {"choices": [], "usage": answer.get("usage")})
    return b"".join(sse.frame(dumps(chunk)) for chunk in chunks) + sse.DONE


def _parts(choice: Json) -> list[Json]:
    if "message" not in choice:
        return [choice]
    rest = dict(choice)
    delta = {key: value for key, value in rest.pop("message").items() if value and key != "role"}
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    opening = {"index": choice["index"], "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    return [opening, rest | {"delta": delta}]
