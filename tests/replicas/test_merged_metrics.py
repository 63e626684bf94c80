"""Any worker's /metrics covers them all, and no counter goes backwards."""

import tempfile
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.parser import text_string_to_metric_families

from pdproxy.observe.merge import MergedMetrics


class Worker:
    def __init__(self, folder, index):
        registry = CollectorRegistry()
        self.requests = Counter("requests", "", ["model"], registry=registry)
        self.wait = Histogram("wait", "", buckets=[1], registry=registry)
        self.streams = Gauge("streams", "", registry=registry)
        self.booked = Gauge("booked", "", registry=registry)
        self.metrics = MergedMetrics(folder, index, registry, fleet_wide={"booked"})

    async def scrape(self):
        families = text_string_to_metric_families((await self.metrics.render()).decode())
        samples = [sample for family in families for sample in family.samples]
        return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


@pytest.fixture
async def start():
    workers = []

    async def start(index):
        workers.append(Worker(Path(folder), index))
        await workers[-1].metrics.start()
        return workers[-1]

    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket's name.
        yield start
        for worker in workers:
            await worker.metrics.close()


async def test_counters_and_histograms_are_summed_and_fleet_wide_gauges_are_not(start):
    workers = [await start(0), await start(1)]
    for number, worker in enumerate(workers, 1):
        worker.requests.labels("shared").inc(number)
        worker.wait.observe(number)
        worker.streams.set(number)
        worker.booked.set(7)
    workers[1].requests.labels('a"\nb').inc()
    for worker in workers:
        assert await worker.scrape() == {
            "requests_total shared": 3,
            'requests_total a"\nb': 1,
            "wait_bucket 1.0": 1,
            "wait_bucket +Inf": 2,
            "wait_count": 2,
            "wait_sum": 3,
            "streams": 3,
            "booked": 7,
        }


async def test_a_dead_workers_counts_stay_and_its_gauges_go(start):
    steady = await start(0)
    for life in (1, 2, 3):
        mortal = await start(1)
        mortal.requests.labels("m").inc(5)
        mortal.streams.set(4)
        for worker in (steady, mortal):
            scraped = await worker.scrape()
            assert (scraped["requests_total m"], scraped["streams"]) == (5 * life, 4)
        await mortal.metrics.close()
        scraped = await steady.scrape()
        assert (scraped["requests_total m"], scraped["streams"]) == (5 * life, 0)
