"""Stored responses in this process's memory, for a single replica without Redis."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from time import monotonic

from pdproxy.stored.store import RECORD_OVERHEAD_BYTES, Found, Limits, Saved


@dataclass(slots=True)
class _Entry:
    parent: str | None
    record: bytes
    used_at: float = 0.0
    children: int = 0
    branch: bool = False
    deleted: bool = False

    @property
    def size_bytes(self) -> int:
        return len(self.record) + RECORD_OVERHEAD_BYTES


@dataclass(slots=True)
class _Tenant:
    entries: OrderedDict[str, _Entry] = field(default_factory=OrderedDict)
    """Least recently used first. A response always comes before the one that it continues."""
    size_bytes: int = 0

    def remove(self, response_id: str) -> None:
        """Remove a response that has no children, and the deleted ones that only it needed."""
        while True:
            entry = self.entries.pop(response_id)
            self.size_bytes -= entry.size_bytes
            if entry.parent is None:
                return
            response_id, parent = entry.parent, self.entries[entry.parent]
            parent.children -= 1
            if parent.children or not parent.deleted:
                return

    def trim(self, limits: Limits) -> None:
        expired_before = monotonic() - limits.ttl_s
        while self.entries:
            response_id, oldest = next(iter(self.entries.items()))
            if oldest.used_at > expired_before and self.size_bytes <= limits.tenant_bytes:
                return
            self.remove(response_id)


class MemoryStore:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tenants: defaultdict[str, _Tenant] = defaultdict(_Tenant)

    async def load(self, tenant: str, response_id: str) -> Found | None:
        entries = self._current(tenant).entries
        last = entries.get(response_id)
        if last is None or last.deleted:
            return None
        ids = [response_id]
        while (parent := entries[ids[-1]].parent) is not None:
            ids.append(parent)
        ids.reverse()
        return Found(ids, [entries[each].record for each in ids], last.children > 0, last.branch)

    async def save(self, tenant: str, ids: list[str], record: bytes) -> Saved:
        own = self._current(tenant)
        entries, (*earlier, response_id) = own.entries, ids
        if response_id in entries:
            return Saved.YES
        if not all(each in entries for each in earlier):
            return Saved.CHAIN_GONE
        entry = _Entry(earlier[-1] if earlier else None, record)
        if entry.size_bytes + sum(entries[each].size_bytes for each in earlier) > self._limits.chain_bytes:
            return Saved.TOO_LARGE
        entries[response_id] = entry
        own.size_bytes += entry.size_bytes
        if earlier:
            entry.branch = entries[earlier[-1]].children > 0
            entries[earlier[-1]].children += 1
        now = monotonic()
        for each in reversed(ids):
            entries[each].used_at = now
            entries.move_to_end(each)
        own.trim(self._limits)
        return Saved.YES

    async def delete(self, tenant: str, response_id: str) -> bool:
        own = self._current(tenant)
        entry = own.entries.get(response_id)
        if entry is None or entry.deleted:
            return False
        entry.deleted = True
        if not entry.children:
            own.remove(response_id)
        return True

    async def drop_expired(self) -> None:
        """For the tenants that have stopped sending requests."""
        for tenant in self._tenants.values():
            tenant.trim(self._limits)

    def _current(self, tenant: str) -> _Tenant:
        own = self._tenants[tenant]
        own.trim(self._limits)
        return own
