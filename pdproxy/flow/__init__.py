"""How a pool of engines serves a request. Start at `pdproxy/pipeline.py`, which puts these parts in order."""
