"""Rate limits: what a request reserves when it arrives, and what it gets back when it ends.

A request reserves all that it may use, so that work in flight counts. Otherwise a hundred long answers that
start together would all pass a limit that has room for one.
"""

import math
from collections import Counter
from functools import partial
from time import monotonic

from pdproxy.apis.errors import Refusal, busy
from pdproxy.flow.context import RequestContext
from pdproxy.flow.record import AccessRecord
from pdproxy.tenants.rates import Bucket, Rates
from pdproxy.tenants.settings import Tenant
from pdproxy.tenants.shared import SharedRates

UNLIMITED_OUTPUT_TOKENS = 4096
"""The least that is reserved for an answer whose request sets no output limit."""
_FADING = 0.99
"""The share of a tenant's longest answer that is still remembered after each further answer."""
_EMBEDDING_BYTES_PER_TOKEN = 3


class RateLimiter:
    def __init__(self) -> None:
        self.rates = Rates()
        self.shared: SharedRates | None = None
        self._reserved_output: Counter[str] = Counter()
        """By bucket, for this replica's open requests."""
        self._longest_output: dict[str, float] = {}

    async def count_request(self, context: RequestContext, tenant: Tenant) -> None:
        """Raises a Refusal if the tenant is over one of its rates. This needs no body."""
        requests = Bucket.of(context.tenant, "request", tenant.requests_per_minute)
        self.check_tokens(context, tenant)
        if requests:
            await self._confirm_room(requests)
            self.rates.spend(requests, 1, monotonic())

    def check_tokens(self, context: RequestContext, tenant: Tenant) -> None:
        if tokens := Bucket.of(context.tenant, "token", tenant.tokens_per_minute):
            self._check(tokens)

    async def reserve_tokens(self, context: RequestContext, tenant: Tenant) -> None:
        """Raises a Refusal if the tenant has none left."""
        tokens = Bucket.of(context.tenant, "token", tenant.tokens_per_minute)
        if tokens and context.is_metered:
            await self._confirm_room(tokens)
            prompt, output = self._most_tokens(context, tokens)
            reserved_s = self.rates.spend(tokens, prompt + output, monotonic())
            self._reserved_output[tokens.name] += output
            context.progress.on_end.append(partial(self._correct, tokens, reserved_s, output))

    async def _confirm_room(self, bucket: Bucket) -> None:
        self._check(bucket)
        if self.shared is not None:
            await self.shared.catch_up(bucket)
            self._check(bucket)

    def _check(self, bucket: Bucket) -> None:
        if self.rates.wait_s(bucket, now := monotonic()):
            # Most answers end far below their limit, so Retry-After counts on getting those tokens back.
            raise _over_rate(self.rates.wait_s(bucket, now, self._reserved_output[bucket.name]), bucket)

    def _most_tokens(self, context: RequestContext, bucket: Bucket) -> tuple[int, int]:
        """The prompt's estimated tokens, and the output to reserve, which is at most one bucket."""
        api, body = context.api, context.body
        if not context.generates:
            return body.size_bytes // _EMBEDDING_BYTES_PER_TOKEN, 0
        limit = api.limit(body)
        if limit is None or limit < 0:
            limit = max(UNLIMITED_OUTPUT_TOKENS, int(self._longest_output.get(bucket.name, 0)))
        answers = max(1, api.prompts(body)) * max(1, api.choices(body))
        return context.read_prompt().tokens, min(limit * answers, bucket.per_minute)

    def _correct(self, bucket: Bucket, reserved_s: float, output: int, record: AccessRecord) -> None:
        """Replace what a request reserved with what it is charged for."""
        charge = record.charge
        self.rates.spend(bucket, charge.input_tokens + charge.output_tokens, monotonic(), reserved_s)
        self._reserved_output[bucket.name] -= output
        longest = _FADING * self._longest_output.get(bucket.name, 0)
        self._longest_output[bucket.name] = max(longest, charge.output_tokens)


def _over_rate(wait_s: float, bucket: Bucket) -> Refusal:
    seconds = max(1, math.ceil(wait_s))
    counted = ", counting what its open requests may still use" if bucket.unit == "token" else ""
    message = f"This key is over its {bucket.per_minute:,} {bucket.unit}s a minute{counted}."
    return busy(429, f"{bucket.unit}_rate", f"{message} Try again in {seconds} s.", seconds)
