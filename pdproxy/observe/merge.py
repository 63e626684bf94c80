"""One /metrics for several workers.

Each worker keeps its figures in a file, and rewrites that file when another worker connects to its socket.
A scrape reports only what is in the files, and a restarted worker starts from the counts in its old file.
So no counter goes backwards, whichever worker is scraped and whichever has died.

The library's multiprocess mode can neither end a series nor hold gauges that are worked out at a scrape.
"""

import asyncio
import contextlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from msgspec import Struct, msgpack
from prometheus_client import CollectorRegistry, Metric, generate_latest

KNOCK_TIMEOUT_S = 1.0

_CUMULATIVE = ("counter", "histogram")
_NEVER_SUMMED = ("process_start_time_seconds", "process_max_fds")

Series = tuple[str, tuple[tuple[str, str], ...]]
"""A sample's name and labels."""


class Family(Struct, array_like=True):
    name: str
    help: str
    type: str
    samples: dict[Series, float]


class MergedMetrics:
    """`folder` is private to the workers and outlives them: make it before they fork.

    Gauges are summed, except those named in `fleet_wide`. Each worker reports those for the whole fleet, so
    the highest value is taken.
    """

    def __init__(
        self, folder: Path, worker: int, registry: CollectorRegistry, fleet_wide: Collection[str] = ()
    ) -> None:
        self._file = folder / f"{worker}.metrics"
        self._registry = registry
        self._fleet_wide = {*fleet_wide, *_NEVER_SUMMED}
        self._inherited = _load(self._file, alive=False) if self._file.exists() else []
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        self._write(self._inherited)
        self._server = await asyncio.start_unix_server(self._answer, self._file.with_suffix(".socket"))

    async def close(self) -> None:
        if self._server is not None:
            self._server.close()
            self._save()

    async def render(self) -> bytes:
        """Every worker's metrics, in Prometheus's text format."""
        files = sorted(self._file.parent.glob("*.metrics"))
        alive = await asyncio.gather(*map(self._refresh, files))
        families = (family for file, up in zip(files, alive, strict=True) for family in _load(file, alive=up))
        registry = CollectorRegistry()
        registry.register(_Fixed(self._merge(families)))
        return generate_latest(registry)

    async def _refresh(self, file: Path) -> bool:
        if file == self._file:
            self._save()
            return True
        with contextlib.suppress(OSError):
            async with asyncio.timeout(KNOCK_TIMEOUT_S):
                reader, writer = await asyncio.open_unix_connection(file.with_suffix(".socket"))
                with contextlib.closing(writer):
                    return bool(await reader.read())
        return False

    def _answer(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            self._save()
            writer.write(b"saved")

    def _save(self) -> None:
        self._write(self._merge([*map(_family, self._registry.collect()), *self._inherited]))

    def _write(self, families: list[Family]) -> None:
        draft = self._file.with_suffix(".draft")
        draft.write_bytes(msgpack.encode(families))
        draft.replace(self._file)

    def _merge(self, families: Iterable[Family]) -> list[Family]:
        merged: dict[str, Family] = {}
        for family in families:
            into = merged.setdefault(family.name, Family(family.name, family.help, family.type, {})).samples
            once = family.name in self._fleet_wide
            for series, value in family.samples.items():
                into[series] = max(into.get(series, value), value) if once else into.get(series, 0) + value
        return list(merged.values())


class _Fixed:
    def __init__(self, families: list[Family]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            metric = Metric(family.name, family.help, family.type)
            for (name, labels), value in family.samples.items():
                metric.add_sample(name, dict(labels), value)
            yield metric


def _family(metric: Metric) -> Family:
    samples = {
        (sample.name, tuple(sorted(sample.labels.items()))): float(sample.value)
        for sample in metric.samples
        if sample.name != f"{metric.name}_created"
    }
    return Family(metric.name, metric.documentation, metric.type, samples)


def _load(file: Path, *, alive: bool) -> list[Family]:
    families = msgpack.decode(file.read_bytes(), type=list[Family])
    return [family for family in families if alive or family.type in _CUMULATIVE]
