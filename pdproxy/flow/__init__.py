"""The life of a request, written once. Start at `life.py`."""
