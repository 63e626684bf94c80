"""Plays a workload over HTTP against any router, and reports as `pdsim run` does."""
