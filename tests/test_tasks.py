import asyncio

from structlog.testing import capture_logs

from pdproxy.common import tasks
from pdproxy.common.tasks import Tasks


async def test_a_failure_is_logged_with_the_name_of_its_task():
    async def fail():
        raise KeyError("x")

    owner = Tasks()
    with capture_logs() as logs:
        await asyncio.wait([owner.spawn(fail(), "doomed")])
        await owner.close()
    assert [(line["event"], line["task"]) for line in logs] == [("task_failed", "doomed")]
    assert len(owner) == 0


async def test_a_task_that_must_keep_running_restarts_after_longer_and_longer_pauses(monkeypatch):
    monkeypatch.setattr(tasks, "FIRST_RESTART_S", 0.001)
    outcomes = [ValueError(), OSError(), KeyError()]

    async def work():
        if outcomes:
            raise outcomes.pop()

    with capture_logs() as logs:
        await Tasks().keep_running(work, "probe")
    assert [line["restart_in_s"] for line in logs] == [0.001, 0.002, 0.004]


async def test_closing_waits_for_the_clean_up_and_restarts_nothing():
    started, steps = asyncio.Event(), []

    async def work():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            steps.append("cleaned up")
            raise OSError

    owner = Tasks()
    task = owner.keep_running(work, "watch")
    await started.wait()
    await owner.close()
    assert steps == ["cleaned up"] and task.cancelled()
