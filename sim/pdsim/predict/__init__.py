"""`pdsim predict`: what pdproxy and other routers would do with a recording's traffic, on its hardware."""

from pdsim.predict.command import add_arguments, main

__all__ = ["add_arguments", "main"]
