"""Random ids."""

import secrets


def random_id() -> str:
    """32 random hex digits."""
    return secrets.token_hex(16)
