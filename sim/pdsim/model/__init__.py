"""A seeded discrete-event model of a fleet, its traffic and its router."""
