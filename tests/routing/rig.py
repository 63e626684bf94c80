"""A scheduler with a hand-turned clock, and prompts of a chosen length."""

import random
from bisect import bisect_right

from pdproxy.ledger.memory import Ledger
from pdproxy.routing.claims import Load, Role
from pdproxy.routing.jobs import Job, Spec
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.prompts import OFFSETS, Estimator, Prompt
from pdproxy.routing.scheduler import Scheduler, Start
from pdproxy.routing.settings import RoutingSettings

SPEED = 10_000


def text(seed, tokens):
    return random.Random(seed).randbytes(4 * tokens)


def prompt_of(seed, tokens):
    """A prompt without its text. Those of one seed are prefixes of each other."""
    blocks = bisect_right(OFFSETS, 4 * tokens) - 1
    return Prompt(tokens, random.Random(seed).randbytes(8 * blocks), 4 * tokens)


def specs(prefills=2, decodes=2, **both):
    both.setdefault("tokens_per_s", SPEED)
    return [Spec(f"p{at}", Role.PREFILL, **both) for at in range(1, prefills + 1)] + [
        Spec(f"d{at}", Role.DECODE, **both) for at in range(1, decodes + 1)
    ]


class Rig:
    def __init__(self, fleet=None, mirror=None, **settings):
        self.now = 0.0
        self.mirror = mirror or Mirror()
        self.ledger = Ledger(self.mirror, lambda: self.now)
        self.scheduler = Scheduler(RoutingSettings(**{"disaggregate": "always", **settings}), self.ledger)
        self.scheduler.set_endpoints(specs() if fleet is None else fleet, self.now)

    def submit(self, prompt, wait_s=3600, **fields):
        job = Job(prompt if isinstance(prompt, Prompt) else Estimator().read("m", b"", prompt), **fields)
        self.scheduler.submit(job, self.now, wait_s)
        return job

    def submit_tokens(self, seed, tokens, **fields):
        return self.submit(prompt_of(seed, tokens), **fields)

    def again(self, job):
        self.scheduler.submit(job, self.now, 3600)

    def placed(self):
        return [start.placement for start in self.run()]

    def place(self, prompt, **fields):
        job = self.submit(prompt, **fields)
        (placement,) = self.placed()
        assert placement.job is job
        return placement

    def prefill(self, placement, cached=None):
        """Let the prompt be computed at the nominal speed. The engine finds what was expected unless told."""
        tokens = placement.slice_tokens or placement.job.prompt.tokens
        cached = placement.expected_cached if cached is None else cached
        self.now += (tokens - cached) / SPEED
        self.scheduler.prefilled(placement, tokens, cached, self.now)

    def finish(self, placement, cached=None):
        self.prefill(placement, cached)
        self.scheduler.finished(placement, self.now)
        return placement

    def serve(self, prompt, **fields):
        return self.finish(self.place(prompt, **fields))

    def on(self, endpoint):
        """The `avoid` that leaves only this endpoint of its role."""
        names = self.scheduler.fleet.endpoints
        return frozenset(name for name in names if name[0] == endpoint[0]) - {endpoint}

    def is_idle(self):
        loads = all(load == Load() for load in self.mirror.loads.values())
        return loads and self.scheduler.idle

    def run(self, confirm=True):
        """The commands that are due now."""
        commands = self.scheduler.commands(self.now)
        while self.scheduler.wake_at <= self.now:
            commands += self.scheduler.commands(self.now)
        for command in commands:
            if confirm and isinstance(command, Start):
                self.scheduler.confirmed(command.placement)
        return commands

    def run_until(self, end):
        commands = self.run()
        while self.scheduler.wake_at <= end:
            self.now = self.scheduler.wake_at
            commands += self.run()
        self.now = end
        return commands
