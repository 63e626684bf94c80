"""Cache hits when each turn of a session enters by a random region: `python -m bench.regions`."""

import random

import structlog
import uvloop

from tests.fleet.site import Site
from tests.fleet.world import NAMES, World

SESSIONS, TURNS, SEED = 30, 6, 1
FIRST_TOKENS, TOKENS_A_TURN = 4000, 1000


async def measure(*, with_header: bool, one_door: bool = False) -> str:
    chance = random.Random(SEED)
    async with Site() as site:
        world = await World.start(site)
        reports = []
        for session in range(SESSIONS):
            text = ""
            for turn in range(TURNS):
                text += chance.randbytes(2 * (TOKENS_A_TURN if turn else FIRST_TOKENS)).hex()
                entry = chance.choice(NAMES)
                replica = world[NAMES[0] if one_door else entry]
                reports.append(await replica.chat(f"session {session}" if with_header else None, text=text))
    cached, prompt = (sum(getattr(r.usage, kind) for r in reports) for kind in ("cached", "prompt"))
    crossed = sum(bool(report.to_region) for report in reports) / len(reports)
    return f"{cached / prompt:.1%} of prompt tokens cached, {crossed:.0%} of requests crossed"


async def main() -> None:
    print("With a session header: ", await measure(with_header=True))
    print("Without one:           ", await measure(with_header=False))
    print("All by one region:     ", await measure(with_header=False, one_door=True))


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    uvloop.run(main())
