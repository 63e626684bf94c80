-- Applies one call of one replica to a pool's ledger, and publishes what changed.
-- wire.py describes the messages and sets the limits. `state` holds the loads, each replica's share of them,
-- its queues and its lease. Pins and each endpoint's prompts are kept in a young and an old hash: at half
-- its bound the young one replaces the old, which drops what was least recently used.

-- After these four come two keys of prompts, young and old, for each forgotten endpoint and then each prompt.
local state, endpoints, pins_young, pins_old = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local channel, me, sequence = ARGV[1], ARGV[2], tonumber(ARGV[3])
local kind, deltas, orders, line, forgotten, prompts, spare_pins = unpack(cmsgpack.unpack(ARGV[4]))

local GAUGES = {requests = 1, tokens = 2, work = 3}
local PROMPT_OVERHEAD_BYTES = 256

local known = redis.call('HMGET', state, 'sequence ' .. me, 'version', 'replicas')
local last, version, replicas = tonumber(known[1]), tonumber(known[2]) or 0, tonumber(known[3]) or 0

-- Deltas add up only if each call runs exactly once and in order. Otherwise the replica has to join
-- again, which replaces its whole share.
if kind == 'join' then
  if last and sequence <= last then return redis.error_reply('LAPSED a later call came first') end
elseif last ~= sequence - 1 then
  return redis.error_reply('LAPSED Redis lost this replica\'s bookings, or its lease ran out')
end

local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)

-- Loads ---------------------------------------------------------------------------------------------

local function read_load(field)
  local packed = redis.call('HGET', state, field)
  return packed and cmsgpack.unpack(packed) or {0, 0, 0}
end

local function add_load(field, delta)
  local load = read_load(field)
  for gauge = 1, 3 do load[gauge] = load[gauge] + delta[gauge + 1] end
  if load[1] == 0 and load[2] == 0 and load[3] == 0 then
    redis.call('HDEL', state, field)
  else
    redis.call('HSET', state, field, cmsgpack.pack(load))
  end
end

local function book(replica, delta)
  add_load('load ' .. delta[1], delta)
  add_load('share ' .. replica .. ' ' .. delta[1], delta)
end

-- Calls `visit` with the rest of the name and the value of each field that starts with `prefix`.
local function each_field(prefix, visit)
  local fields = redis.call('HGETALL', state)
  for i = 1, #fields, 2 do
    if string.sub(fields[i], 1, #prefix) == prefix then
      visit(string.sub(fields[i], #prefix + 1), cmsgpack.unpack(fields[i + 1]))
    end
  end
end

local function publish(...)
  version = redis.call('HINCRBY', state, 'version', 1)
  redis.call('SPUBLISH', channel, cmsgpack.pack({version, ...}))
end

-- Leases --------------------------------------------------------------------------------------------

local function evict(replica, undone)
  each_field('share ' .. replica .. ' ', function(endpoint, share)
    local delta = {endpoint, -share[1], -share[2], -share[3]}
    book(replica, delta)
    undone[#undone + 1] = delta
  end)
  redis.call('HDEL', state, 'sequence ' .. replica, 'line ' .. replica)
end

-- Renews this replica's lease and evicts those that lapsed. A join or a leave evicts the caller too.
local function renew_leases()
  local leases = cmsgpack.unpack(redis.call('HGET', state, 'leases') or cmsgpack.pack({}))
  local gone, undone, before = {}, {}, replicas
  if kind == 'beat' then leases[me] = now_ms end
  for replica, seen_ms in pairs(leases) do
    -- A lease from the future was written under another server's clock, before a failover.
    if math.abs(now_ms - seen_ms) > LEASE_MS or (replica == me and kind ~= 'beat') then
      evict(replica, undone)
      leases[replica] = nil
      gone[#gone + 1] = replica
    end
  end
  if kind == 'join' then leases[me] = now_ms end
  replicas = 0
  for _ in pairs(leases) do replicas = replicas + 1 end
  redis.call('HSET', state, 'leases', cmsgpack.pack(leases), 'replicas', replicas)
  if #gone > 0 or replicas ~= before then publish('', replicas, gone, undone, {}, false, {}, {}) end

  redis.call('ZREMRANGEBYSCORE', endpoints, '-inf', now_ms - KEEP_S * 1000)
  redis.call('EXPIRE', state, KEEP_S)
end

local function snapshot()
  local loads, lines = {}, {}
  each_field('load ', function(endpoint, load) loads[#loads + 1] = {endpoint, unpack(load)} end)
  each_field('line ', function(replica, waiting) lines[#lines + 1] = {replica, waiting} end)
  return {loads, lines}
end

-- Pins and prompts ----------------------------------------------------------------------------------
-- Each lives in two generations of a hash. When the young one holds half the limit it replaces the
-- old one, which drops what was least recently used without keeping an order.

local function retire(young, old)
  redis.call('UNLINK', old)
  redis.call('RENAME', young, old)
end

local function read_pin(role, session)
  if session == '' then return '' end
  local field = role .. ' ' .. session
  return redis.call('HGET', pins_young, field) or redis.call('HGET', pins_old, field) or ''
end

local function write_pin(role, session, endpoint)
  local added = redis.call('HSET', pins_young, role .. ' ' .. session, endpoint)
  redis.call('EXPIRE', pins_young, KEEP_S)
  if added == 1 and redis.call('HLEN', pins_young) * 2 >= MAX_PINS then retire(pins_young, pins_old) end
end

-- Returns the bytes that this frees in the young generation.
local function drop_prompt(key, old, tip)
  local bytes = redis.call('HSTRLEN', key, tip)
  redis.call('HDEL', bytes > 0 and key or old, tip)
  return bytes > 0 and bytes + PROMPT_OVERHEAD_BYTES or 0
end

local function store_prompt(prompt, key, old)
  local endpoint, extends, tip = prompt[1], prompt[4], prompt[5]
  local packed = cmsgpack.pack({now_ms, prompt})
  if #packed * 2 > MAX_PROMPT_BYTES then return end
  local freed = drop_prompt(key, old, tip)
  if extends ~= '' and extends ~= tip then freed = freed + drop_prompt(key, old, extends) end
  local grown = #packed + PROMPT_OVERHEAD_BYTES - freed
  if redis.call('HINCRBY', key, 'bytes', grown) * 2 > MAX_PROMPT_BYTES then
    redis.call('EXPIRE', key, KEEP_S)
    retire(key, old)
    redis.call('HSET', key, 'bytes', #packed + PROMPT_OVERHEAD_BYTES)
  end
  redis.call('HSET', key, tip, packed)
  redis.call('EXPIRE', key, KEEP_S)
  redis.call('ZADD', endpoints, now_ms, endpoint)
  redis.call('EXPIRE', endpoints, KEEP_S)
end

-- Orders --------------------------------------------------------------------------------------------

-- The position of the candidate to book, or nil if the replica should choose again.
local function pick(claim, pin, force)
  local gauge, candidates, pin_seen = GAUGES[claim[2]], claim[3], claim[5]
  if pin ~= '' and pin ~= pin_seen then
    for position, candidate in ipairs(candidates) do
      if candidate[1] == pin then return position end
    end
    if not force then return nil end
  end
  local closest, least_excess = 1, math.huge
  for position, candidate in ipairs(candidates) do
    local excess = read_load('load ' .. candidate[1])[gauge] - candidate[4]
    if excess <= 0 then return position end
    if excess < least_excess then closest, least_excess = position, excess end
  end
  return force and closest or nil
end

-- Books all of a request's claims or none, adding to `deltas` and `moved_pins`.
local function book_order(claims, force, moved_pins)
  local picks, pins, refused = {}, {}, false
  for i, claim in ipairs(claims) do
    pins[i] = read_pin(claim[1], claim[4])
    picks[i] = pick(claim, pins[i], force)
    refused = refused or not picks[i]
  end
  if refused then return {{}, pins} end

  for i, claim in ipairs(claims) do
    local role, session, candidate = claim[1], claim[4], claim[3][picks[i]]
    local endpoint = candidate[1]
    deltas[#deltas + 1] = {endpoint, 1, candidate[2], candidate[3]}
    book(me, deltas[#deltas])
    if session ~= '' then
      write_pin(role, session, endpoint)
      if pins[i] ~= endpoint then moved_pins[#moved_pins + 1] = {role, session, endpoint} end
      pins[i] = endpoint
    end
  end
  return {picks, pins}
end

-- The call ------------------------------------------------------------------------------------------

local function prompt_keys(position) return KEYS[3 + 2 * position], KEYS[4 + 2 * position] end

for i = 1, #forgotten do redis.call('UNLINK', prompt_keys(i)) end
for i, prompt in ipairs(prompts) do store_prompt(prompt, prompt_keys(#forgotten + i)) end

if kind ~= 'change' then renew_leases() end
local others = kind == 'join' and snapshot()

local verdicts, moved_pins = {}, {}
if kind == 'leave' then
  deltas, line = {}, false
else
  redis.call('HSET', state, 'sequence ' .. me, ARGV[3])
  if line then redis.call('HSET', state, 'line ' .. me, cmsgpack.pack(line)) end
  for _, delta in ipairs(deltas) do book(me, delta) end
  for _, pin in ipairs(spare_pins) do
    if read_pin(pin[1], pin[2]) == '' then
      write_pin(unpack(pin))
      moved_pins[#moved_pins + 1] = pin
    end
  end
  for i, order in ipairs(orders) do verdicts[i] = book_order(order[1], order[2], moved_pins) end
end

local listeners = kind == 'leave' and replicas or replicas - 1
if listeners > 0 and (line or #deltas + #moved_pins + #forgotten + #prompts > 0) then
  publish(me, replicas, {}, deltas, moved_pins, line, forgotten, prompts)
end
-- A snapshot's version includes this call's events: some servers send those before the reply, some after.
if others then return cmsgpack.pack({now_ms, version, replicas, unpack(others)}) end
return cmsgpack.pack({now_ms, verdicts})
