"""The numbers that steer routing, each with its reason. The estimators keep their own.

Times are multiples of `ttft_target`, so 0.4 is 2 s by default. Prices are in tokens of waiting.
"""

# The order

AGEING = 0.1
"""A second of waiting counts as this many seconds less work, so that long work cannot be passed for ever."""
LONGEST = 4.0
"""In the order, no work counts as longer than this, or a slow engine would starve its longest prompts."""

# When work leaves

WINDOW = 0.4
"""An endpoint gets more work while it has less than this left. What is sent can no longer be passed."""
LOCKSTEP_WINDOW = 2.5
"""The same for ranks that step together. Work that just misses a step there waits out two."""
FEW_REQUESTS = 4
"""With fewer in flight, short work goes even past the window. The engine may let it pass a long prompt."""
FEW_REQUESTS_PASSING = 32
"""The same for an engine that is known to let it pass."""
SLICE = 0.15
"""The work in one slice. It is what a short request may have to wait for."""
LOCKSTEP_SLICE = 1.0
"""The same in lockstep, where a step or two are lost between slices."""
PASSED_SLICES = 3
"""This many go as one where the engine lets short work pass by itself, so that fewer steps are lost."""
LEAST_SLICE_TOKENS = 4096
"""A learned speed includes each slice's overhead. Smaller slices would lower it, and so shrink further."""
SHORT_SLICES = 1.5
"""Work of up to this many slices is short."""
QUIET = 12.0
"""A prompt is not sliced if no other request has come for this long, since nobody would pass it."""
OVERBOOKING = 1.15
"""Decode's KV is booked before prefill starts. Booking only as much as there is would leave some idle."""

# Where it goes

STAY = 0.6
"""A session that would get its first token within this time stays without a look at other endpoints."""
MOVE_PRICE = 20.0
"""For a token that another endpoint holds. Computing it again delays others, and evicts their prompts."""
DOUBT = 1.2
"""A prompt up to this many times as old as the oldest that is counted on is tried where it was."""
BALANCE_PRICE = 4.0
"""For a new token on an endpoint with the mean share of live conversations. Their next turns will follow."""
REQUEST_PRICE = 500
"""For each request in flight, since tiny prompts cost more than their tokens."""
STORE_LOAD = 0.04
"""Loading a token from a shared store takes this share of the time to compute it."""
LOCKSTEP_TOKENS = 4096
"""The usual step of ranks in lockstep, for engines that do not report theirs."""
STEPS_WAITED = 2.0
"""A short prompt waits for the running step and the one that is already fixed."""
GATHERING = 0.5
"""The share of a long prompt's time that is charged for slowing the steps of a server's other ranks."""
LIVE = 24.0
"""The time constant over which a cached conversation stops counting as live."""
DECODE_REQUEST_TOKENS = 14_000
"""A request lengthens a decode step as much as this much context does, as measured on MiniMax-M2."""
AT_EASE = 0.7
"""A decode endpoint keeps its conversations up to this share of its KV, and of `tpot_target`."""
PLACE_WAIT = 0.6
"""What an endpoint that decodes is taken to need to free one place."""
LEAN = 0.4
"""How much later a turn may come, for the sake of being computed in the cache that keeps it longer."""
LONG_ENOUGH = 12.0
"""A decode cache that keeps an unused prompt for this long is as good as any."""
INFLOW = 0.5
"""For each token that a decode endpoint runs, this much of its cache is not counted on."""
STALL_TOKENS = 40
"""A prompt that is computed on decode may stall the streams there for this many times `tpot_target`."""

SMALL_SLICE = 0.04
"""The work in one slice on a decode endpoint. Its streams stall for that long, and then flow as long."""
LEAST_SMALL_SLICE_TOKENS = 2048

# Lending

PRESSED = 1.0
"""Prefill is overloaded for a request that would wait this long for it."""
LENDING = 12.0
"""Lending to decode has ended when nothing has been lent for this long."""
TRIAL_REQUESTS = 2
"""How many requests a lender gets while its time per token is unknown."""
WAITS_SAVED = 4.0
"""A request that leaves the line for decode also shortens the waits of those that come after it."""

# Pulling a prefix from a peer

PULL_TOKENS = 8192
"""A pull takes as long as computing this many tokens. llm-d measured that it pays from 8,700."""
PULL_PRICE = 1.0
"""For a pulled token, whose first copy keeps its room until it is evicted."""

# Flex

FLEX_SLICE = 0.1
"""The work in one slice of flex work. It is what another request may have to wait for."""
FLEX_CACHE = 0.9
"""Flex work fills a cache only this far, since the conversations there go on growing."""
KEEP = 72.0
"""Flex work evicts no prompt that is younger than this, which covers an answer and a five-minute pause."""

# Floods

FLOOD_REQUESTS = 4
"""A tenant floods when it has more than this many requests waiting for each endpoint."""
CONVERSATION = 240.0
"""How long a conversation is taken to last. The other tenants keep cache for what they compute meanwhile."""

# Looking again

REVIEW = 0.1
"""How often the queue is looked at if no event asks for it sooner."""
PATIENCE = 0.5
"""How long room is left to another replica whose queue does not move. That replica may be stuck."""
