"""Logs, metrics and the state that operators see."""
