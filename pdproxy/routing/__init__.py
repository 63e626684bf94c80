"""Where a request should go, and when. Nothing here does I/O, and the clock is passed in.

Each part can be read alone. From the outside in:

- `scheduler` takes events and gives commands. It adds deadlines and queue limits to `router`, which
  books endpoints in the ledger. `jobs` and `claims` hold the values that they exchange.
- What is believed: `prompts`, `index` and `cache` say which endpoint holds which prefix. `beliefs/` has one
  estimator for each learned figure, `endpoint` gathers them, and `learning` feeds them.
- Which endpoints may serve: `fleet`, and `tenants` when one tenant floods the queue.
- What each costs: `costs`. `choice` picks where a prompt is computed and `decode` where it is decoded;
  `decode_affinity` refines both under `disaggregate: auto`. `simple` has the simple policies.
- When work leaves: `admission` holds cold conversations, `ranking` and `queue` order the rest, `pacing` says
  when an endpoint has room and how large a slice is, `planner` writes the claims, and `release` drives them.
- Under overload: `shedding` picks whom a full queue refuses, `places` remembers how long a refused request
  has waited, and `starvation` puts the oldest jobs first.
- For operators: `overview` and `saturation`.
"""
