"""Service tiers. A flex request runs only on spare capacity, and has a price of its own."""

TIER_FIELD = "service_tier"
FLEX, DEFAULT = "flex", "default"
FLEX_PRIORITY = -10_000
"""Added to a flex request's priority. It then gives way to any tenant, wherever priorities decide."""
