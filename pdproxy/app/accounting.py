"""Wires up who may call, what they are billed, and the trace. A part that is not configured never runs."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pdproxy.apis import APIS
from pdproxy.apis.errors import Refusal
from pdproxy.app.parts import Parts
from pdproxy.billing.biller import Biller
from pdproxy.billing.journal import Journal
from pdproxy.billing.route import get_usage
from pdproxy.billing.running import RunningTotals
from pdproxy.billing.trace import Recorder
from pdproxy.billing.usage_file import UsageFile
from pdproxy.config import ConfigError
from pdproxy.flow.record import OLD_ROUTER, AccessRecord
from pdproxy.observe import logs
from pdproxy.settings import Settings
from pdproxy.tenants.auth import TenantAuth
from pdproxy.tenants.shared import SharedRates


async def start_accounting(app: Parts, stack: AsyncExitStack) -> TenantAuth:
    accounting = _Accounting(app)
    stack.push_async_callback(accounting.close)
    accounting.start(app.settings)
    app.registry.register(accounting)
    return accounting.auth


class _Accounting(Collector):
    def __init__(self, app: Parts) -> None:
        settings = app.settings
        self._app = app
        self._billing = bool(settings.prices or settings.usage_file)
        self._journals: dict[str, Journal] = {}
        self._biller: Biller | None = None
        self._totals: RunningTotals | None = None
        self.auth = TenantAuth(
            settings, app.pools, app.ledgers, needs_usage=self._billing or settings.record is not None
        )

    def start(self, settings: Settings) -> None:
        app = self._app
        if settings.record:
            journal = self._open("trace", "record", settings.record)
            app.observers.append(partial(self._record, Recorder(journal, settings.record_salt)))
        if self._billing:
            file, writer = settings.usage_file, secrets.token_hex(8)
            if file:
                app.usage_file = UsageFile(self._open("usage", "usage_file", file), _log_records)
            self._totals = RunningTotals(writer, app.ledgers, settings.usage_keep_days)
            self._biller = Biller(writer, app.usage_file, self._totals.count)
            app.observers.append(self._account)
        app.admin.router.add_get("/admin/usage", self._get_usage)
        self.configure(settings)
        app.on_reload.append(self.configure)
        app.live_settings |= {"api_keys", "tenants", "trust_cache_salt"}
        app.live_settings |= {"prices", "currency"} if self._billing else set()

    def configure(self, settings: Settings) -> None:
        self.auth.configure(settings)
        if self._biller is not None:
            self._biller.set_prices(settings.prices, settings.currency)
        limited = any(
            each.requests_per_minute or each.tokens_per_minute for each in settings.tenants.values()
        )
        if limited and self.auth.limiter.shared is None and self._app.ledgers.client is not None:
            self.auth.limiter.shared = SharedRates(self.auth.limiter.rates, self._app.ledgers)

    async def close(self) -> None:
        if self._app.usage_file is not None:
            self._app.lost_records = not await self._app.usage_file.close()
        async with asyncio.TaskGroup() as closing:
            for journal in self._journals.values():
                closing.create_task(asyncio.to_thread(journal.close))
            for part in (self._totals, self.auth.limiter.shared, self.auth.concurrency):
                if part is not None:
                    closing.create_task(part.close())

    def collect(self) -> Iterator[Metric]:
        waiting = GaugeMetricFamily(
            "pdproxy_journal_waiting_lines", "Lines not yet on disk.", labels=["file"]
        )
        failing = GaugeMetricFamily(
            "pdproxy_journal_failing", "Processes whose writes fail.", labels=["file"]
        )
        dropped = CounterMetricFamily("pdproxy_journal_dropped_lines", "Lines given up on.", labels=["file"])
        for name, journal in self._journals.items():
            waiting.add_metric([name], journal.waiting_lines)
            failing.add_metric([name], journal.failing)
            dropped.add_metric([name], journal.dropped_lines)
        yield from (waiting, failing, dropped)

    async def _get_usage(self, request: web.Request) -> web.Response:
        if self._totals is None:
            raise Refusal(404, "billing_off", "Usage is counted only with `prices` or `usage_file` set.")
        return await get_usage(request, self._totals)

    def _open(self, name: str, setting: str, path: Path) -> Journal:
        try:
            self._journals[name] = Journal(path)
        except OSError as error:
            raise ConfigError(f"{setting}: cannot append to {path}: {error.strerror}") from None
        return self._journals[name]

    def _account(self, access: AccessRecord) -> None:
        # A request that was refused for its key or its rate gets no line, or anybody could fill the disk.
        admitted = access.pool or access.to_region
        metered = access.route in APIS or access.charge.input_tokens
        if self._biller is not None and admitted and metered and not access.from_region:
            self._biller.bill(access)

    def _record(self, recorder: Recorder, access: AccessRecord) -> None:
        if access.pool == OLD_ROUTER and (old_router := self._app.old_router):
            recorder.record(access, access.model or access.unlisted_model, None, dict(old_router.servers))
        elif flow := self._app.pools.flows.get(access.pool):
            used = (flow.pool.endpoints.get(name or "") for name in (access.prefill, access.decode))
            capacities = [each.capacity_tokens for each in used if each]
            capacity = min(filter(None, capacities), default=None)
            recorder.record(access, access.model or access.base_model, capacity)


async def _log_records(lines: list[bytes]) -> bool:
    return await logs.error_surely("usage_unwritten", [{"record": line.decode().rstrip()} for line in lines])
