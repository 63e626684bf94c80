"""Random ids."""

import os

_ID_BYTES = 16
_IDS_PER_CALL = 256

_unused: list[str] = []
os.register_at_fork(after_in_child=_unused.clear)


def random_id() -> str:
    """32 random hex digits. They are fetched in batches, since each fetch is a system call."""
    if not _unused:
        _unused.extend(os.urandom(_ID_BYTES * _IDS_PER_CALL).hex(" ", _ID_BYTES).split())
    return _unused.pop()
