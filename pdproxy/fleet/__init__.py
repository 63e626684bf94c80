"""Which endpoints exist, and whether they work."""
