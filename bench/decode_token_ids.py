"""What a warm chat turn costs on real vLLM, with and without prefill's token ids in the decode leg.

Run it as `python -m bench.decode_token_ids`. The model is tiny, which does not matter here: only the work of
the engines' HTTP processes depends on the token ids.
"""

import os
import statistics
import time
import urllib.request
import uuid
from collections import defaultdict
from functools import partial
from pathlib import Path

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.engines.base import Facts, Leg, Peer, Request
from pdproxy.engines.vllm import Vllm
from tests.real_engines import servers
from tests.real_engines.launches import LAUNCHES, MODEL, Launch, Ports, vllm
from tests.real_engines.tiny_model import tiny

TURNS = 20
CONTEXT_TOKENS = 65_536
PROMPT_BYTES = 150_000
PEER = Peer("127.0.0.1", None, Facts())


def launch(role: str, ports: Ports) -> Launch:
    return tiny(vllm("NixlConnector", role, ports), CONTEXT_TOKENS)


def conversation() -> Body:
    """Source code in 100 messages, much as a coding agent has read it."""
    source = "".join(file.read_text() for file in sorted(Path(__file__).parents[1].glob("pdproxy/*/*.py")))
    size = PROMPT_BYTES // 101
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": source[at * size : (at + 1) * size]}
        for at in range(101)
    ]
    return Body.parse(dumps({"model": MODEL, "messages": turns, "max_tokens": 1}))


def send(server: servers.Server, leg: Leg) -> bytes:
    headers = {"Content-Type": "application/json", **leg.headers}
    with urllib.request.urlopen(
        urllib.request.Request(server.url + leg.path, leg.body.encode(), headers)
    ) as reply:
        return bytes(reply.read())


def cpu_s(server: servers.Server) -> float:
    """Of its HTTP process, which tokenizes. The engine's core is another process."""
    fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def turn(prefill: servers.Server, decode: servers.Server, body: Body, with_ids: bool) -> dict[str, float]:
    handshake, request = Vllm(), Request(APIS["/v1/chat/completions"], body, uuid.uuid4().hex)
    first = handshake.prefill_leg(request, PEER, PEER)
    if not with_ids:
        first = first._replace(body=first.body.without(["return_token_ids"]))
    began, prefill_s, decode_s = time.monotonic(), cpu_s(prefill), cpu_s(decode)
    answer = send(prefill, first)
    proxy_s = time.process_time()
    second = handshake.decode_leg(request, PEER, PEER, loads(answer))
    proxy_s = time.process_time() - proxy_s
    assert (
        second is not None and (b"prompt_token_ids" in second.body.fields["kv_transfer_params"]) == with_ids
    )
    usage = loads(send(decode, second))["usage"]
    return {
        "prompt tokens": usage["prompt_tokens"],
        "prefill CPU ms": 1000 * (cpu_s(prefill) - prefill_s),
        "proxy CPU ms": 1000 * proxy_s,
        "decode CPU ms": 1000 * (cpu_s(decode) - decode_s),
        "wall ms": 1000 * (time.monotonic() - began),
    }


def main() -> None:
    LAUNCHES.update(
        {"tiny-prefill": partial(launch, "kv_producer"), "tiny-decode": partial(launch, "kv_consumer")}
    )
    body, samples = conversation(), defaultdict(list)
    with servers.running("tiny-prefill", "tiny-decode") as (prefill, decode):
        turn(prefill, decode, body, with_ids=False)  # The cold turn.
        for with_ids in (False, True) * TURNS:
            samples[with_ids].append(turn(prefill, decode, body, with_ids))
    for with_ids, turns in samples.items():
        means = (f"{name} {statistics.fmean(each[name] for each in turns):,.1f}" for name in turns[0])
        print(f"{'with' if with_ids else 'without'} token ids: {', '.join(means)}")


if __name__ == "__main__":
    main()
