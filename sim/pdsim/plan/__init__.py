"""`pdsim plan`: how to split a number of GPUs for given traffic."""

from pdsim.plan.command import add_arguments, main

__all__ = ["add_arguments", "main"]
