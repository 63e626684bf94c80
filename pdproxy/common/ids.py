"""Random ids."""

import os


def random_id() -> str:
    """32 random hex digits."""
    return os.urandom(16).hex()
