"""Who is refused when the queue is full: the lowest priority, then the tenant furthest over its share."""

from msgspec import Struct

from pdproxy.routing.jobs import Job


class _Group(Struct):
    """The waiting requests of one tenant at one priority, oldest first, with their sizes in bytes."""

    share: float
    jobs: dict[Job, int] = {}
    size_bytes: int = 0


class Shedding:
    """The requests that may be shed. One that an engine has already worked on is never among them."""

    def __init__(self) -> None:
        self._groups: dict[int, dict[str, _Group]] = {}

    def add(self, job: Job) -> None:
        tenants = self._groups.setdefault(job.priority, {})
        group = tenants.get(job.tenant) or tenants.setdefault(job.tenant, _Group(job.share))
        group.jobs[job] = job.prompt.size_bytes
        group.size_bytes += job.prompt.size_bytes

    def remove(self, job: Job) -> None:
        tenants = self._groups.get(job.priority, {})
        if (group := tenants.get(job.tenant)) and job in group.jobs:
            group.size_bytes -= group.jobs.pop(job)
            if not group.jobs:
                del tenants[job.tenant]
            if not tenants:
                del self._groups[job.priority]

    def victim(self, *, by_bytes: bool) -> Job | None:
        """At the lowest priority, the newest request of the tenant with the most waiting for its share."""
        if not self._groups:
            return None

        def excess(group: _Group) -> tuple[float, float]:
            newest = next(reversed(group.jobs))
            return (group.size_bytes if by_bytes else len(group.jobs)) / group.share, newest.arrived_at or 0.0

        return next(reversed(max(self._groups[min(self._groups)].values(), key=excess).jobs))
