"""Which engine servers exist, how they are, and which of them may get requests.

- `pool` joins the parts, and `roster` says which endpoints are usable. `pairing` says with which partners,
  and `catalogue` for which models. Routing hears of changes as the pool's `listener`.
- Which exist: `discovery` follows `dns` and `kubernetes` (with `pods`), and `edits` the admin API's
  `changes`. `registry` makes an `endpoint` of what they list, and `departures` notes what is missing.
- What each says: `health_check` polls it, and has its `facts` and `versions` read. `counters` are read on
  demand. `checking` has the calls, and `reactions` what follows from the news.
- How each is: `health` has the table of states. `monitor` assigns blame, `hangs` watches `progress`, and both
  may send a `token_probe`. `work_done` says what an engine did for a client that left.
- Wrong KV: `leases` and `unlike` find it, and `caches` keeps requests from it with `salts`.
- `kv_events` tells routing what the caches have evicted.
"""
