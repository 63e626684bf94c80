"""Bookings, session pins and cached prompts: in memory, or shared through Redis."""
