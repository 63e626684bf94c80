"""Reading the settings from flags, environment variables and the config file."""

from pdproxy.config.sources import ConfigError, Source, load

__all__ = ["ConfigError", "Source", "load"]
