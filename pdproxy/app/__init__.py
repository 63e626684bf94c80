"""The only place where the parts are wired together."""

from pdproxy.app.replica import App

__all__ = ["App"]
