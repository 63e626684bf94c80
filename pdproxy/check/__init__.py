"""`pdproxy check`: what is wrong with the settings and the engines, before traffic shows it."""

from pdproxy.check.command import run

__all__ = ["run"]
