"""Where a request should go, and when. No I/O; the clock is passed in."""
