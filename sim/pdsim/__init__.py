"""Simulated engines, the demo, and the fleet simulator."""
