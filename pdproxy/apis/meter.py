"""The usage meter: everything that engines reported and computed for one request. No I/O.

The usage in the client's answer, the bill, the rate limit and the metrics all come from here. The rules are
in docs/billing.md. In short, a request costs what it would have cost had nothing failed, a client that hangs
up pays for the work that was done, and no engine's figure is believed if it is impossible.
"""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from pdproxy.apis import last_resort
from pdproxy.apis.base import Api
from pdproxy.apis.body import Body
from pdproxy.apis.merge import merged_usage
from pdproxy.apis.usage import FREE, UNKNOWN, Charge, Usage, total

_TEMPLATE_TOKENS = 8192
"""The most that a chat template adds to a prompt, beyond two tokens for each byte of the body."""
_LONGEST_CONTEXT_TOKENS = 16 * 1024**2
_MEDIA = re.compile(rb'"(?:input_)?(?:image|video|audio|file|document)(?:_url|_data)?"')
_ROUNDING_TOKENS = 64
"""How far a cache hit can be from a prefix's length, since engines cache whole pages."""


class ExpectedHit(NamedTuple):
    """The cache hit that a request would have had, when the engine that could have told us did not."""

    tokens: int = 0
    """The length that an engine reported for an earlier prompt which this one continues."""
    share: float = 0.0
    """The part of the prompt's bytes that the endpoint had seen before, from 0 to 1."""
    page_tokens: int = 1

    def of(self, prompt_tokens: int) -> int:
        tokens = min(self.tokens or int(self.share * prompt_tokens), max(0, prompt_tokens - 1))
        return tokens - tokens % self.page_tokens


class UsageMeter(Struct, eq=False, gc=False):
    api: Api
    body: Body

    usage: Usage = UNKNOWN
    """What the client was told, or would have been."""
    estimated: bool = False
    """Some part of `usage` is not an engine's own figure."""
    saw_impossible: bool = False

    prefill: Usage | None = None
    """From the first prefill leg that answered. A later one would find the cache that this one warmed."""
    prefill_lost: bool = False
    """The KV was transferred, but prefill's answer never came."""
    sliced: Usage | None = None
    """The longest slice's prompt, with the cache hit that the first slice found."""
    sliced_computed: int = 0
    sliced_written: int = 0
    resumed_output: int = 0
    """Output tokens that a resumed attempt was given as part of its prompt."""
    expected_hit: ExpectedHit | None = None
    """Set once the request has been disturbed before any engine reported its cache hit."""
    warmed_own_cache: bool = False
    """An attempt that failed may have left this prompt in a cache."""
    abandoned_share: float = 0.0
    """The part of the prompt that an engine was working on when the client hung up."""

    sent_output: int = 0
    """An estimate of the output tokens streamed so far."""
    answer: Any = None
    """The unstreamed answer, to count its output from if the engine did not."""
    counted: Usage = UNKNOWN
    """Counts made after the request ended, in place of those that no engine reported."""
    context_tokens: int | None = None
    """The model's context length, if it is known."""

    entry_region_bills: bool = False
    """The request came from another region, whose own meter checks the answer again."""

    _doubts_prompt: bool = False
    _doubts_output: bool = False
    _parts: dict[Hashable, Usage] | None = None

    # What engines report

    def checked(self, usage: Usage) -> Usage:
        """`usage` without the figures that this request cannot have caused."""
        prompt, cached, written, output = usage
        if prompt and prompt > _TEMPLATE_TOKENS and prompt - self.resumed_output > self._most_prompt(prompt):
            most = self._most_prompt(prompt)
            prompt, cached, written = None, cached if (cached or 0) <= most else None, None
        elif prompt and cached and cached > prompt:
            cached = prompt
        if output and output > 1 and output > self._most_output(output):
            output = None
        if (prompt, cached, written, output) == usage:
            return usage
        self.saw_impossible = True
        return Usage(prompt, cached, written, output)

    def add_slice(self, usage: Usage) -> None:
        if self.prefill is None and usage.prompt:
            self.sliced_computed += max(0, usage.prompt - (usage.cached or 0))
            self.sliced_written += usage.written or 0
            first = self.sliced or usage
            self.sliced = Usage(max(usage.prompt, first.prompt or 0), first.cached or 0)

    def add_prefill(self, usage: Usage) -> None:
        if self.prefill is None:
            self.prefill = usage

    def add_answer(self, reported: Usage, part: Hashable = None) -> Usage:
        """Take the usage in the engine's answer, and return the usage that the client should see.

        `part` is the prompt's index in a batch whose prompts each report their own usage.
        """
        usage = self.checked(reported)
        if usage is not reported:
            usage = self._filled_in(usage, reported)
        if part is not None and self.api.name == "generate":
            if self._parts is None:
                self._parts = {}
            if part or len(self._parts) > 1 or self.api.prompts(self.body) > 1:
                usage = self._parts[part] = self._corrected_part(usage)
                return usage
        usage = self._corrected(usage)
        self.usage = self.usage.updated(usage)
        if self.entry_region_bills and (self._doubts_prompt or self._doubts_output):
            return reported  # The entry region would mistake our estimates for an engine's figures.
        return usage

    def add_samples(self, samples: Sequence["UsageMeter"]) -> None:
        """Take over the meters of a fan-out's requests, one for each choice."""
        self.usage = merged_usage([sample.reported() for sample in samples])
        self.estimated = any(sample.estimated for sample in samples)
        self.saw_impossible = any(sample.saw_impossible for sample in samples)
        self.sent_output = sum(max(sample.sent_output, sample.reported().output or 0) for sample in samples)
        self.abandoned_share = max(sample.abandoned_share for sample in samples)
        if self.usage.cached is None:
            self.expected_hit = self.expected_hit or samples[0].expected_hit

    # What goes wrong

    def disturbed(self, expected: ExpectedHit, *, may_have_computed: bool) -> None:
        """An attempt ended early or without its counts, or the request was sent away from its cache."""
        if self.prefill is not None:
            return
        self.warmed_own_cache |= may_have_computed
        if self.expected_hit is None:
            if self.api.prompts(self.body) > 1:  # The first prompt's share stands for them all.
                expected = expected._replace(tokens=0)
            elif self.sliced is not None:
                expected = ExpectedHit(self.sliced.cached or 0)
            elif self.usage.cached:
                expected = ExpectedHit(self.usage.cached)
            self.expected_hit = expected

    # What the request used

    def reported(self) -> Usage:
        """The best that the engines' own figures can tell."""
        if self._parts:
            usage = total(self._parts.values())
            if len(self._parts) >= self.api.prompts(self.body):
                return usage
            return (self.prefill or UNKNOWN)._replace(output=usage.output)  # Some prompts never reported.
        if self.usage.prompt or self.prefill is None or not self.prefill.prompt:
            return self.usage
        prefill = self.prefill._replace(prompt=self.prefill.prompt + self.resumed_output, output=None)
        return self._corrected(prefill)._replace(output=self.usage.output)

    def needs_counting(self, *, completed: bool, hung_up: bool) -> bool:
        """Whether the request will be charged for something that no engine has counted."""
        if completed and self._has_all_counts():
            return False
        chargeable = self.is_chargeable(completed=completed, hung_up=hung_up)
        return chargeable and (self.lacks_prompt() or self.lacks_output(completed=completed))

    def _has_all_counts(self) -> bool:
        return bool(self.usage.prompt) and self.usage.output is not None and not self.estimated

    def is_chargeable(self, *, completed: bool, hung_up: bool) -> bool:
        """A request that failed and gave the client nothing is free."""
        if completed or self.sent_output:
            return True
        return hung_up and bool(self.abandoned_share or self.sliced or self.reported().prompt)

    def lacks_prompt(self) -> bool:
        """Whether the charge needs the prompt's length, and no engine has given it."""
        only_slices = self.sliced is not None and not (
            self.abandoned_share or self.sent_output or self.answer
        )
        return self._doubts_prompt or not (self.reported().prompt or only_slices)

    def lacks_output(self, *, completed: bool) -> bool:
        if not completed:
            return self.sent_output > (self.reported().output or 0)
        return self._doubts_output or self.reported().output is None

    def final(self, *, completed: bool, hung_up: bool) -> tuple[Usage, Charge]:
        """The usage for logs and metrics, and the charge. `completed` means that the client got it all."""
        if completed and self._has_all_counts():
            prompt, cached, _, output = self.usage
            return self.usage, Charge(prompt or 0, min(cached or 0, prompt or 0), output or 0)
        usage = self.reported()
        if not self.is_chargeable(completed=completed, hung_up=hung_up):
            return usage, FREE
        prompt, cached, written, output = usage
        estimated = self.estimated or not completed
        if not completed or output is None or self._doubts_output:
            estimated = True
            if self.lacks_output(completed=completed):
                output = self._estimated_output()
        if not prompt or self._doubts_prompt:
            estimated = True
            prompt = self._estimated_prompt()
        if cached is None and self.expected_hit is not None and not (completed and usage.prompt):
            # Nobody should lose the discount because the engine's count never came.
            discount = self.expected_hit.of(prompt)
        else:
            discount = min(cached or 0, prompt)
        if estimated:
            usage = Usage(prompt, cached and discount, written, output)
        return usage, Charge(prompt, discount, output or 0, estimated)

    def _estimated_prompt(self) -> int:
        if not self.lacks_prompt() and self.sliced is not None:
            return self.sliced.prompt or 0
        whole = self.counted.prompt or last_resort.prompt_tokens(self.api, self.body)
        if self.abandoned_share and not self.sent_output:
            return max(int(whole * self.abandoned_share), (self.sliced or UNKNOWN).prompt or 0)
        return whole

    def _estimated_output(self) -> int:
        output = self.counted.output or self.sent_output
        if not output and self.answer is not None:
            output = last_resort.text_tokens(last_resort.answer_text(self.answer))
        return min(output, self._most_output(output))

    def _corrected(self, reported: Usage) -> Usage:
        """Decode counts transferred KV as cached, so its cache counts are replaced, never added to."""
        prompt, cached, written, output = reported
        if output is not None:
            output += self.resumed_output
        if prompt is None:
            return Usage(None, cached, written, output)
        prompt = max(0, prompt - self.resumed_output)
        source = self.prefill or reported
        if self.prefill_lost and source is reported and (cached or 0) >= prompt:
            source = UNKNOWN  # A real hit is never the whole prompt.
        if source.cached is not None or cached is not None:
            found = source.cached or 0
            # Slices may overlap a little or be evicted, which must not cost the hit that the first one found.
            before_slices = min(found, (self.sliced or UNKNOWN).cached or 0)
            cached = min(max(before_slices, found - self.sliced_computed), prompt)
        if self.expected_hit is not None and prompt:
            cached = self._undisturbed_hit(prompt, cached, self.expected_hit.of(prompt))
        if source.written is not None or written is not None:
            written = min((source.written or 0) + self.sliced_written, prompt - (cached or 0))
        return Usage(prompt, cached, written, output)

    def _corrected_part(self, usage: Usage) -> Usage:
        if self.expected_hit is None or not usage.prompt:
            return usage
        expected = self.expected_hit.of(usage.prompt)
        return usage._replace(cached=self._undisturbed_hit(usage.prompt, usage.cached, expected))

    def _undisturbed_hit(self, prompt: int, found: int | None, expected: int) -> int | None:
        """The hit that a later attempt found is wrong if it moved, or if it found our own earlier work."""
        if found is None and expected and self.api.name == "messages":
            found = 0  # SGLang's Messages leaves out a count of 0.
        if found is None or found == expected:
            return found
        own_work = self.warmed_own_cache and found > expected
        if abs(found - expected) <= prompt // 50 and not (own_work and found >= prompt - _ROUNDING_TOKENS):
            return found
        if found > expected and not own_work:
            return found
        self.estimated = self.estimated or expected > 0
        return expected

    def _filled_in(self, usage: Usage, reported: Usage) -> Usage:
        """Stand-ins for the impossible figures, so that the client does not see them either."""
        prompt, cached, written, output = usage
        if prompt is None and reported.prompt is not None:
            prompt = self.prefill and self.prefill.prompt
            if not prompt:
                self._doubts_prompt = True
                prompt = last_resort.prompt_tokens(self.api, self.body)
            prompt += self.resumed_output
            written = reported.written
            cached = None if reported.cached is None else min(cached or 0, prompt)
        if output is None and reported.output is not None:
            self._doubts_output = True
            output = max(0, self._estimated_output() - self.resumed_output)
        self.estimated = True
        return Usage(prompt, cached, written, output)

    # What is possible. Each bound is worked out only as far as `claimed` makes it necessary.

    def _most_prompt(self, claimed: int) -> int:
        most = 2 * self.body.size_bytes + _TEMPLATE_TOKENS
        if claimed <= most:
            return most
        most *= self.api.choices(self.body)
        if any(map(_MEDIA.search, self.body.fields.values())):  # A short URL can stand for a long video.
            return max(most, self.context_tokens or _LONGEST_CONTEXT_TOKENS)
        return most

    def _most_output(self, claimed: int) -> int:
        api, body = self.api, self.body
        limit = api.limit(body) or 0
        # Speculative decoding can overshoot a limit by a few tokens.
        each = limit + _ROUNDING_TOKENS if limit > 0 else self.context_tokens or _LONGEST_CONTEXT_TOKENS
        if claimed <= each:
            return each
        return each * max(api.choices(body), body.integer("best_of") or 1) * api.prompts(body)
