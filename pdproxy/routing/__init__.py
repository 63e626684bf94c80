"""Where a request should go, and when. Nothing here does I/O, and the clock is passed in.

- `scheduler` takes events and gives commands. Read it first, with `tuning`, which has the numbers.
- When work leaves: `queue` has the one order, `pacing` says when an endpoint has room and how large a slice
  is, `spare` when flex work may run, and `limits` who is refused.
- Where it goes: `fleet` and `floods` say which endpoints may serve. `choice` picks where a prompt is
  computed, and `decode` where it is decoded. `lending` says when a prefill endpoint decodes.
  `simple` has the simple policies.
- The ledger: `planner` writes the `claims`, `bookings` follows them to their end, and `mirror` is this
  replica's view of it.
- What is believed: `prompts`, `index` and `cache` say which endpoint holds which prefix. `learning` feeds
  `capacity` and the other `estimators`, and `endpoint` gathers them.
- For operators: `overview`, and `ratio`, which says when a server should change role.
"""
