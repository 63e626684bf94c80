"""Fits a model of the fleet to a recording that shows only what clients saw.

Behind another router, a wait cannot be told from a prefill. So each figure starts from the requests that
were quickest, and is then moved for as long as the simulation comes closer to the recording.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from statistics import median
from typing import Any, NamedTuple

from msgspec.structs import replace

from pdsim.model.scenario import Scenario
from pdsim.model.simulation import quantile
from pdsim.plan.fit import fit_decode, rounded
from pdsim.plan.profiles import PlanError, Profile
from pdsim.plan.search import Layout, Roles
from pdsim.predict.playback import Playback, Served, figures

USUAL_POLICIES = ("sticky", "session-hash", "cache-aware", "smg", "least-tokens", "round-robin")
SEEDS = (1, 2, 3)
_ENOUGH_REQUESTS = 3000
"""Fewer are played with several seeds, since which server gets a conversation is luck."""
_MOST_MOVES = 6
_WORTH_A_MOVE = 0.98
_STEPS = (1.3, 1.08)
_HALVINGS = 7
_MOVED_TOGETHER = {
    # Fields of a profile, and the power of a step by which they move.
    ("kv_tokens",): 1.0,
    ("prefill_tokens_per_s",): 1.0,
    ("tokenize_tokens_per_s",): 2.0,
    ("step_s", "step_per_request_s"): 0.5,
}
_SHORTEST_S = 0.02
_HIT_WEIGHT = 20
_SPEED_WEIGHT = 3
_TIMES = ("ttft_mean_s", "ttft_p25_s", "ttft_p50_s", "ttft_p75_s", "ttft_p90_s", "tpot_p50_s", "tpot_p90_s")


class Model(NamedTuple):
    layout: Layout
    policy: str
    """The one that served the recording."""

    def play(self, playback: Playback, targets: Scenario, policy: str | None = None) -> list[list[Served]]:
        """A run for each seed."""
        seeds = SEEDS[: math.ceil(_ENOUGH_REQUESTS / len(playback.entries))]
        return [playback.play(policy or self.policy, self.layout.scenario(targets), seed) for seed in seeds]


def pooled(playback: Playback, runs: Sequence[Sequence[Served]]) -> dict[str, float | None]:
    """The figures of all runs together. Cache hits cover the same requests as the recorded ones."""
    known = [each.cached_tokens is not None for each in playback.recorded]
    known = known if any(known) else [True] * len(known)
    return figures(
        [
            each if is_known else each._replace(cached_tokens=None)
            for run in runs
            for each, is_known in zip(run, known, strict=True)
        ]
    )


def factor(modelled_s: float, recorded_s: float) -> float:
    """How many times the larger time is the smaller. Differences of a few milliseconds hardly count."""
    larger, smaller = sorted((modelled_s + _SHORTEST_S, recorded_s + _SHORTEST_S), reverse=True)
    return larger / smaller


def distance(playback: Playback, runs: Sequence[Sequence[Served]]) -> float:
    recorded, modelled = figures(playback.recorded), pooled(playback, runs)
    gaps = [abs(math.log((modelled[name] or math.inf) / real)) for name in _TIMES if (real := recorded[name])]
    if (hits := recorded["cache_hits"]) is not None:
        gaps.append(_HIT_WEIGHT * abs((modelled["cache_hits"] or 0) - hits))
    return sum(gaps) + 2 * math.log(usual_factor(playback, runs))


def usual_factor(playback: Playback, runs: Sequence[Sequence[Served]]) -> float:
    """By which one request's TTFT is off, at the median."""
    return median(
        factor(modelled.ttft_s or 0, recorded.ttft_s)
        for run in runs
        for modelled, recorded in zip(run, playback.recorded, strict=True)
        if recorded.ttft_s
    )


class Calibration:
    def __init__(
        self,
        playback: Playback,
        targets: Scenario,
        servers: tuple[int, int],
        given: dict[str, Any],
        decode_kv_tokens: int | None,
    ) -> None:
        """`servers` counts prefills and decodes. `given` has the profile's fields that are known."""
        self._playback, self._targets, self._given = playback, targets, given
        self._prefills, self._decodes = servers
        self._decode_kv_tokens = decode_kv_tokens
        self._most_running, self._most_tokens = _peaks(playback, self._decodes)
        self._first_guess = _first_guess(playback, self._decodes) | given

    def fit(self, policy: str) -> Model:
        """The hardware that best explains the recording, if this policy served it."""
        self._policy, self._fields, self._distance = policy, self._first_guess, math.inf
        self._try()
        if "kv_tokens" not in self._given:  # A cache can shrink a long way before anything is evicted.
            for halvings in range(1, _HALVINGS):
                self._try(kv_tokens=self._first_guess["kv_tokens"] / 2**halvings)
        for step in _STEPS:
            self._try(max_requests=None if self._fields.get("max_requests") else self._most_running)
            for names, power in _MOVED_TOGETHER.items():
                if self._given.keys().isdisjoint(names) and not self._move(names, step**power):
                    self._move(names, step**-power)
        return self._model(self._fields, policy)

    def _move(self, names: Sequence[str], change: float) -> bool:
        """Change these fields again and again while that helps. False if it never does."""
        for moves in range(_MOST_MOVES):
            if not self._try(**{name: self._fields[name] * change for name in names}):
                return moves > 0
        return True

    def _try(self, **changes: Any) -> bool:
        fields = self._fields | changes
        found = distance(
            self._playback, self._model(fields, self._policy).play(self._playback, self._targets)
        )
        # The quickest requests show prefill's speed, and luck in placement must not outweigh them.
        speed, first_speed = fields["prefill_tokens_per_s"], self._first_guess["prefill_tokens_per_s"]
        found += _SPEED_WEIGHT * abs(math.log(speed / first_speed))
        if is_closer := found < _WORTH_A_MOVE * self._distance:
            self._fields, self._distance = fields, found
        return is_closer

    def _model(self, fields: dict[str, Any], policy: str) -> Model:
        """Both roles get the same hardware, but decode at least the KV that it was seen to use."""
        longest = max(each.input_tokens + each.output_tokens for each in self._playback.requests)
        fields = rounded(fields | {"kv_tokens": max(round(fields["kv_tokens"]), longest, 1024)})
        source = f"Fitted to a recording of {len(self._playback.entries):,} requests. `gpus` counts servers."
        try:
            prefill = Profile(
                name="prefill", gpus=1, model=self._playback.entries[0].model, source=source, **fields
            )
        except ValueError as error:
            raise PlanError(f"the recording gives no usable profile: {error}") from None
        room: dict[str, Any] = {
            "name": "decode",
            "kv_tokens": self._decode_kv_tokens or max(prefill.kv_tokens, self._most_tokens),
        }
        if self._prefills and not self._decode_kv_tokens:
            room["assumed"] = [*prefill.assumed, "kv_tokens"]
        roles = Roles(prefill if self._prefills else None, prefill.model_copy(update=room))
        return Model(Layout(roles, self._prefills, self._decodes), policy)


def _first_guess(playback: Playback, decodes: int) -> dict[str, Any]:
    fields = fit_decode(
        [replace(entry, decode="all", plain=entry.outcome == "ok") for entry in playback.entries], decodes
    )
    steps_s = 2 * fields["step_s"]
    streams = [
        (
            entry.input_tokens - (possible if entry.cached_tokens is None else entry.cached_tokens),
            entry.input_tokens,
            max(entry.ttft_s - steps_s, entry.ttft_s / 4),
        )
        for entry, possible in zip(playback.entries, playback.possible_hits, strict=True)
        if entry.ttft_s
    ]
    longer = sorted(streams)[len(streams) * 3 // 4 :]
    speed = max(1.0, quantile(sorted(computed / seconds for computed, _, seconds in longer), 0.95))
    # What else a first token takes grows with the whole prompt. The model has it as tokenizing, in each leg.
    token_s = quantile(
        sorted((seconds - computed / speed) / max(1, tokens) for computed, tokens, seconds in streams), 0.2
    )
    new_tokens = sum(entry.input_tokens for entry in playback.entries) - sum(playback.possible_hits)
    return fields | {
        "prefill_tokens_per_s": speed,
        "tokenize_tokens_per_s": 2 / max(token_s, 1e-6),
        "kv_tokens": new_tokens + playback.cached_before_tokens,
    }


def _peaks(playback: Playback, decodes: int) -> tuple[int, int]:
    """The most requests that a decode was generating at once, and enough KV for the most that were open."""

    def peak(weight: Callable[[int], int]) -> int:
        return max(accumulate(change for _, change in sorted(changes(weight))))

    def changes(weight: Callable[[int], int]) -> Iterator[tuple[float, int]]:
        for entry in playback.entries:
            if entry.ttft_s:
                tokens = weight(entry.input_tokens + (entry.output_tokens or 0))
                yield from (
                    (entry.arrived_at + entry.ttft_s, tokens),
                    (entry.arrived_at + entry.duration_s, -tokens),
                )

    return max(1, math.ceil(peak(lambda _: 1) / decodes)), 2 * peak(lambda tokens: tokens) // decodes
