"""A proxy for LLM engines that run prefill and decode on separate servers."""

__version__ = "0.3.0"
