"""One sick engine out of four, in either role: does every request succeed, and is the engine taken out?

`make test-sick-engines` sends 1,000 requests for each sickness, on the default settings.
"""

import argparse
import asyncio
import itertools
import logging
import sys
from dataclasses import dataclass
from time import monotonic

import structlog

from pdsim.engine import expected_text
from pdsim.engine.faults import SICKNESSES
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until

ROUTES = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
OUT = ("ejected", "hung", "asleep")


@dataclass
class Run:
    succeeded: int
    attempts_on_sick: int
    out_after_s: float
    others_ejected: int


async def run(engine, role, sickness, *, requests, bare=False, clients=32, **settings):
    async with Rig(engine, 4, 4, sim={"answer_tokens": 8}, **settings) as rig:
        await rig.make_bare(rig.engines if bare else [])
        sick, numbers, succeeded = getattr(rig, role), iter(range(requests)), 0
        health = rig.pool.endpoints[sick.url].health

        async def client():
            nonlocal succeeded
            for number in numbers:
                path = ROUTES[number % len(ROUTES)]
                body = body_for(path, f"question {number}", stream=number % 3 > 0)
                answer = await rig.post(path, body)
                if answer.status == 200 and answer.text == expected_text(path, body):
                    succeeded += 1
                else:
                    print(f"request {number} got {answer.status}: {answer.raw[-300:]}", file=sys.stderr)

        async def watch():
            while True:
                for each in rig.pool.endpoints.values():
                    if each.health.state in OUT and each.name not in out_after_s:
                        out_after_s[each.name] = monotonic() - began
                        if each.name != sick.url:
                            print(f"a sound {each.role} is out: {each.health.problem}", file=sys.stderr)
                await asyncio.sleep(0.01)

        began, out_after_s = monotonic(), {}
        watching = asyncio.create_task(watch())
        sick.sicken(sickness)
        try:
            await asyncio.gather(*(client() for _ in range(clients)))
            await until(lambda: sick.url in out_after_s, 30)
        finally:
            watching.cancel()
        attempts = sum(sick.url in (a.prefill, a.decode) for record in rig.reports for a in record.attempts)
        sick.heal()
        await until(lambda: health.state == "up", 60)
        return Run(succeeded, attempts, out_after_s[sick.url], len(out_after_s) - 1)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["vllm", "sglang"])
    parser.add_argument("--roles", nargs="+", default=["prefill", "decode"])
    parser.add_argument("--sicknesses", nargs="+", default=[*SICKNESSES], choices=SICKNESSES)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--bare", action="store_true", help="engines without counters or server info")
    args = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    print("| Engine | Role | Sickness | Succeeded | Attempts on it | Out after | Others ejected |")
    print("|---|---|---|---|---|---|---|")
    failed = False
    for engine, role, sickness in itertools.product(args.engines, args.roles, args.sicknesses):
        result = await run(
            engine,
            role,
            sickness,
            requests=args.requests,
            bare=args.bare,
            clients=args.clients,
            probe_interval_s=1,
        )
        figures = f"{result.succeeded} | {result.attempts_on_sick} | {result.out_after_s:.1f} s"
        print(f"| {engine} | {role} | {sickness} | {figures} | {result.others_ejected} |", flush=True)
        failed |= result.succeeded < args.requests or result.out_after_s > 15 or result.others_ejected > 0
    return failed


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
