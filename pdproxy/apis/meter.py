"""The usage meter: everything that engines reported and computed for one request. No I/O.

The usage in the client's answer, the bill, the rate limit and the metrics all come from here. The rules are
in docs/tenants.md. In short, a request costs what it would have cost had nothing failed, a client that hangs
up pays for the work that was done, and no engine's figure is believed if it is impossible.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from pdproxy.apis import bounds, last_resort
from pdproxy.apis.base import Api
from pdproxy.apis.body import Body
from pdproxy.apis.expected_hit import ExpectedHit
from pdproxy.apis.merge import merged_usage
from pdproxy.apis.uncounted import Uncounted
from pdproxy.apis.usage import FREE, UNKNOWN, Charge, Usage, total


class UsageMeter(Struct, eq=False, gc=False):
    """Its figures change only through its methods."""

    _api: Api
    _body: Body = Body({})

    _usage: Usage = UNKNOWN
    """What the client was told, or would have been."""
    _estimated: bool = False
    """Some part of that is not an engine's own figure."""
    _saw_impossible: bool = False

    _prefill: Usage | None = None
    """From the first prefill leg that answered. A later one would find the cache that this one warmed."""
    _prefill_lost: bool = False
    """The KV was transferred, but prefill's answer never came."""
    _sliced: Usage | None = None
    """The longest slice's prompt, with the cache hit that the first slice found."""
    _sliced_computed: int = 0
    _sliced_written: int = 0
    _resumed_output: int = 0
    """Output tokens that a resumed attempt was given as part of its prompt."""
    _expected_hit: ExpectedHit | None = None
    """Set once the request has been disturbed before any engine reported its cache hit."""
    _found_hit: int | None = None
    """What the engine then did find."""
    _warmed_own_cache: bool = False
    """An attempt that failed may have left this prompt in a cache."""
    _at_fault: bool = False
    """Sound engines refused the request, so it pays for the work that was done before that."""

    _uncounted: Uncounted = field(default_factory=Uncounted)
    _context_tokens: int | None = None
    """The model's context length, if it is known."""

    _entry_region_bills: bool = False
    """The request came from another region, whose own meter checks the answer again."""

    _doubts_prompt: bool = False
    _doubts_output: bool = False
    _parts: dict[int, Usage] | None = None

    # What is asked for, and where

    def start(self, body: Body) -> None:
        """`body` is the request as its destination gets it."""
        self._body = body

    def limit_context(self, context_tokens: int | None) -> None:
        self._context_tokens = context_tokens

    def leave_bill_to_entry_region(self) -> None:
        self._entry_region_bills = True

    def for_sample(self) -> "UsageMeter":
        return UsageMeter(self._api, _expected_hit=self._expected_hit)

    # What engines report

    def checked(self, usage: Usage) -> Usage:
        """`usage` without the figures that this request cannot have caused."""
        prompt, cached, written, output = usage
        most = bounds.TEMPLATE_TOKENS
        if prompt and prompt > most:
            most = bounds.most_prompt(self._api, self._body, self._context_tokens, prompt)
        if prompt and prompt - self._resumed_output > most:
            prompt, cached, written = None, cached if (cached or 0) <= most else None, None
        elif prompt and cached and cached > prompt:
            cached = prompt
        if (
            output
            and output > 1
            and output > bounds.most_output(self._api, self._body, self._context_tokens, output)
        ):
            output = None
        if (prompt, cached, written, output) == usage:
            return usage
        self._saw_impossible = True
        return Usage(prompt, cached, written, output)

    def add_slice(self, usage: Usage) -> None:
        if self._prefill is None and usage.prompt:
            self._sliced_computed += max(0, usage.prompt - (usage.cached or 0))
            self._sliced_written += usage.written or 0
            first = self._sliced or usage
            self._sliced = Usage(max(usage.prompt, first.prompt or 0), first.cached or 0)

    def add_prefill(self, usage: Usage) -> None:
        if self._prefill is None:
            self._prefill = usage

    def add_answer(self, reported: Usage, part: int | None = None) -> Usage:
        """Take the usage in the engine's answer, and return the usage that the client should see.

        `part` is the choice's index, if the usage may be that of one choice alone.
        """
        usage = self.checked(reported)
        if usage is not reported:
            usage = self._filled_in(usage, reported)
        if part is None:
            self._parts = None
        elif part or self._parts or self._api.prompts(self._body) * self._api.choices(self._body) > 1:
            self._parts = self._parts or {}
            usage = self._parts[part] = self._corrected_part(usage)
            return usage
        usage = self._corrected(usage)
        self._usage = self._usage.updated(usage)
        if self._entry_region_bills and (self._doubts_prompt or self._doubts_output):
            return reported  # The entry region would mistake our estimates for an engine's figures.
        return usage

    def keep_answer(self, answer: Any) -> None:
        self._uncounted.answer = answer

    def sent(self, output: int) -> None:
        """About this many output tokens have been streamed so far."""
        self._uncounted.sent_output = output

    def add_counts(self, counted: Usage) -> None:
        self._uncounted.counted = counted

    def add_samples(self, samples: Sequence["UsageMeter"]) -> None:
        """Take over the meters of a fan-out's requests, one for each choice."""
        self._usage = merged_usage([sample.reported() for sample in samples])
        self._estimated = any(sample._estimated for sample in samples)
        self._saw_impossible = any(sample._saw_impossible for sample in samples)
        self._uncounted.add_samples([sample._uncounted for sample in samples])
        self.sent(sum(max(each._uncounted.sent_output, each.reported().output or 0) for each in samples))
        self._at_fault = any(sample._at_fault for sample in samples)
        if self._usage.cached is None:
            self._expected_hit = self._expected_hit or samples[0]._expected_hit

    # What goes wrong

    def disturbed(self, expected: ExpectedHit, *, may_have_computed: bool) -> None:
        """An attempt ended early or without its counts, or the request was sent away from its cache."""
        if self._prefill is not None:
            return
        self._warmed_own_cache |= may_have_computed
        if self._expected_hit is None:
            if self._api.prompts(self._body) > 1:  # The first prompt's share stands for them all.
                expected = expected._replace(tokens=0)
            elif self._sliced is not None:
                expected = ExpectedHit(self._sliced.cached or 0)
            elif self._usage.cached:
                expected = ExpectedHit(self._usage.cached)
            self._expected_hit = expected

    def lost_prefill(self, expected: ExpectedHit) -> None:
        self._prefill_lost = True
        self._estimated |= self._prefill is None  # No engine has said what was cached, even if that is 0.
        self.disturbed(expected, may_have_computed=False)

    def resumed(self, output: int) -> None:
        """The next attempt gets this many of the output tokens as part of its prompt."""
        self._resumed_output = output

    def blame_request(self) -> None:
        self._at_fault = True

    def abandoned(self, share: float = 1.0, most_computed: int | None = None, output: int = 0) -> None:
        """The client hung up while an engine was at work."""
        limit = bounds.output_limit(self._api, self._body)
        self._uncounted.abandoned_share, self._uncounted.most_computed = share, most_computed
        answers = self._api.prompts(self._body) * self._api.choices(self._body)
        self._uncounted.unsent_output = answers * min(output, limit or output)

    # What the request used

    @property
    def body(self) -> Body:
        return self._body

    @property
    def prefill(self) -> Usage:
        return self._prefill or UNKNOWN

    @property
    def sliced_computed(self) -> int:
        return self._sliced_computed

    @property
    def resumed_output(self) -> int:
        return self._resumed_output

    @property
    def saw_impossible(self) -> bool:
        return self._saw_impossible

    def answer_text(self) -> str | None:
        """The output in an unstreamed answer."""
        return self._uncounted.answer_text()

    def uncorrected(self) -> Usage | None:
        """The counts of the one engine that served it whole, unless they have had to be corrected."""
        corrected = self._prefill or self._sliced_computed or self._expected_hit or self._saw_impossible
        return None if corrected else self.reported()

    @property
    def has_work(self) -> bool:
        """Whether an engine is known to have computed any of the prompt."""
        return bool(self._uncounted.abandoned_share or self._sliced or self.reported().prompt)

    def reported(self) -> Usage:
        """The best that the engines' own figures can tell."""
        if self._parts:
            choices, output = self._api.choices(self._body), total(self._parts.values()).output
            by_prompt = {part // choices: usage for part, usage in self._parts.items()}
            have_reported = len(by_prompt) >= self._api.prompts(self._body)
            usage = total(by_prompt.values()) if have_reported else self._prefill or UNKNOWN
            return usage._replace(output=output)
        if self._usage.prompt or self._prefill is None or not self._prefill.prompt:
            return self._usage
        prefill = self._prefill._replace(prompt=self._prefill.prompt + self._resumed_output, output=None)
        return self._corrected(prefill)._replace(output=self._usage.output)

    def found_hit(self, final: Usage) -> int | None:
        """The cache hit that an engine really had, which is not always the one that is billed."""
        return final.cached if self._found_hit is None else self._found_hit

    def needs_counting(self, *, completed: bool, hung_up: bool) -> bool:
        """Whether the request will be charged for something that no engine has counted."""
        if completed and self.has_all_counts():
            return False
        chargeable = self.is_chargeable(completed=completed, hung_up=hung_up)
        return chargeable and (self.lacks_prompt() or self.lacks_output(completed=completed))

    def has_all_counts(self) -> bool:
        return bool(self._usage.prompt) and self._usage.output is not None and not self._estimated

    def is_chargeable(self, *, completed: bool, hung_up: bool) -> bool:
        """A request that failed through no fault of its own, and gave the client nothing, is free."""
        if completed or self._uncounted.sent_output:
            return True
        return (hung_up or self._at_fault) and self.has_work

    def lacks_prompt(self) -> bool:
        """Whether the charge needs the prompt's length, and no engine has given it."""
        only_slices = self._sliced is not None and not self._uncounted.goes_beyond_slices
        return self._doubts_prompt or not (self.reported().prompt or only_slices)

    def lacks_output(self, *, completed: bool) -> bool:
        if not completed:
            return self._uncounted.sent_output > (self.reported().output or 0)
        return self._doubts_output or self.reported().output is None

    def final(self, *, completed: bool, hung_up: bool) -> tuple[Usage, Charge]:
        """The usage for logs and metrics, and the charge. `completed` means that the client got it all."""
        if completed and self.has_all_counts():
            prompt, cached, _, output = self._usage
            return self._usage, Charge(prompt or 0, min(cached or 0, prompt or 0), output or 0)
        usage = self.reported()
        if not self.is_chargeable(completed=completed, hung_up=hung_up):
            return usage, FREE
        prompt, cached, written, output = usage
        estimated = self._estimated or not completed
        if not completed or output is None or self._doubts_output:
            estimated = True
            if self.lacks_output(completed=completed):
                output = self._estimated_output()
            if self._uncounted.unsent_output:
                output = (output or 0) + self._uncounted.unsent_output
        if not prompt or self._doubts_prompt:
            estimated = True
            prompt = self._estimated_prompt()
        if cached is None and self._expected_hit is not None and not (completed and usage.prompt):
            # Nobody should lose the discount because the engine's count never came.
            discount = self._expected_hit.of(prompt)
        else:
            discount = min(cached or 0, prompt)
        if estimated:
            usage = Usage(prompt, cached and discount, written, output)
        return usage, Charge(prompt, discount, output or 0, estimated)

    def _estimated_prompt(self) -> int:
        sliced_tokens = (self._sliced or UNKNOWN).prompt or 0
        if sliced_tokens and not self.lacks_prompt():
            return sliced_tokens
        return self._uncounted.prompt(self._api, self._body, sliced_tokens, self._expected_hit)

    def _estimated_output(self) -> int:
        output = self._uncounted.output()
        return min(output, bounds.most_output(self._api, self._body, self._context_tokens, output))

    def _corrected(self, reported: Usage) -> Usage:
        """Decode counts transferred KV as cached, so its cache counts are replaced, never added to."""
        prompt, cached, written, output = reported
        if output is not None:
            output += self._resumed_output
        if prompt is None:
            return Usage(None, cached, written, output)
        prompt = max(0, prompt - self._resumed_output)
        source = self._prefill or reported
        if self._prefill_lost and source is reported and (cached or 0) >= prompt:
            source = UNKNOWN  # A real hit is never the whole prompt.
        if source.cached is not None or cached is not None:
            found = source.cached or 0
            # Slices may overlap a little or be evicted, which must not cost the hit that the first one found.
            before_slices = min(found, (self._sliced or UNKNOWN).cached or 0)
            cached = min(max(before_slices, found - self._sliced_computed), prompt)
        if self._expected_hit is not None and prompt:
            self._found_hit = cached
            cached = self._undisturbed_hit(prompt, cached, self._expected_hit)
        if source.written is not None or written is not None:
            written = min((source.written or 0) + self._sliced_written, prompt - (cached or 0))
        return Usage(prompt, cached, written, output)

    def _corrected_part(self, usage: Usage) -> Usage:
        if self._expected_hit is None or not usage.prompt:
            return usage
        return usage._replace(cached=self._undisturbed_hit(usage.prompt, usage.cached, self._expected_hit))

    def _undisturbed_hit(self, prompt: int, found: int | None, expected: ExpectedHit) -> int | None:
        if found is None and expected.of(prompt) and self._api.name == "messages":
            found = 0  # SGLang's Messages leaves out a count of 0.
        if found is None:
            return None
        hit = expected.corrects(prompt, found, warmed_own_cache=self._warmed_own_cache)
        self._estimated |= hit not in (0, found)
        return hit

    def _filled_in(self, usage: Usage, reported: Usage) -> Usage:
        """Stand-ins for the impossible figures, so that the client does not see them either."""
        prompt, cached, written, output = usage
        if prompt is None and reported.prompt is not None:
            prompt = self._prefill and self._prefill.prompt
            if not prompt:
                self._doubts_prompt = True
                prompt = last_resort.prompt_tokens(self._api, self._body)
            prompt += self._resumed_output
            written = reported.written
            cached = None if reported.cached is None else min(cached or 0, prompt)
        if output is None and reported.output is not None:
            self._doubts_output = True
            output = max(0, self._estimated_output() - self._resumed_output)
        self._estimated = True
        return Usage(prompt, cached, written, output)
