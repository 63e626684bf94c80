"""Checks many seeded combinations of API, engine, mode, region, fault and hang-up: `make combinations`."""

import argparse
import sys
from collections import Counter

import structlog
import uvloop

from tests.combinations.cases import draw
from tests.combinations.rules import check_all


def show(case, sentences):
    if sentences:
        print(case, *(sentence[:400] for sentence in sentences), sep="\n    ", flush=True)
    elif case.seed % 100 == 0:
        print(f"At seed {case.seed}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=3000)
    parser.add_argument("--log", action="store_true", help="print the proxies' warnings too")
    args = parser.parse_args()
    if not args.log:
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    cases = map(draw, range(args.first, args.first + args.cases))
    failures, features = uvloop.run(check_all(cases, on_checked=show))
    kinds = Counter(sentence.partition(":")[0] for _, broken in failures for sentence in broken)
    print("Paths taken:", ", ".join(f"{name} {count}" for name, count in sorted(features.items())))
    print(f"{len(failures)} of {args.cases} cases broke a rule", dict(kinds) or "")
    return bool(failures)


sys.exit(main())
