-- The index of one tenant's stored responses. Its keys and values are a stored format: see docs/responses.md.
--
-- KEYS[1]: a hash of each response's link (JSON), and of the tenant's total under "bytes".
-- KEYS[2]: a sorted set of the responses, scored by their last use in microseconds.
-- KEYS[3...]: the records that the operation touches.
--
-- A script may only touch the keys that it is given. So an operation returns the ids of the responses that
-- it dropped from the index, and the caller removes their records.

local links, order = KEYS[1], KEYS[2]
local MAX_DROPPED = 2000 -- in one call, so that Redis never stalls; the next save drops more
local dropped = {}

local function read(id)
  local text = redis.call('HGET', links, id)
  return text and cjson.decode(text)
end

local function write(id, link)
  redis.call('HSET', links, id, cjson.encode(link))
end

local function whole(number)
  return string.format('%.0f', number)
end

-- Drop a response, and the deleted ones that only it needed.
local function drop(id)
  local link = read(id)
  redis.call('ZREM', order, id)
  while link do
    redis.call('HDEL', links, id)
    redis.call('ZREM', order, id)
    redis.call('HINCRBY', links, 'bytes', whole(-link.bytes))
    dropped[#dropped + 1] = id
    id = link.parent
    link = id and read(id)
    if link then
      link.children = link.children - 1
      if link.children > 0 or not link.deleted then return write(id, link) end
    end
  end
end

local operations = {}

-- Returns whether the response has children, whether it is a branch, and its chain's ids, newest first.
function operations.find(id)
  local link = read(id)
  if not link or link.deleted then return {} end
  local found = {link.children > 0 and 1 or 0, link.branch and 1 or 0, id}
  while link.parent do
    found[#found + 1] = link.parent
    link = read(link.parent)
    if not link then return {} end
  end
  return found
end

-- The last arguments are the chain's ids, newest first, and KEYS[3...] are their records.
-- Returns the outcome, then the dropped ids.
function operations.save(record, bytes, ttl_ms, tenant_bytes, chain_bytes, ...)
  local ids = {...}
  if read(ids[1]) then return {'saved'} end
  local room = chain_bytes - bytes
  for at = 2, #ids do
    local link = read(ids[at])
    if not link or redis.call('EXISTS', KEYS[at + 2]) == 0 then return {'chain_gone'} end
    room = room - link.bytes
  end
  if room < 0 then return {'too_large'} end

  redis.call('SET', KEYS[3], record) -- The first write, so a Redis that is full refuses all of it.
  local link = {parent = ids[2], bytes = tonumber(bytes), children = 0}
  if ids[2] then
    local parent = read(ids[2])
    link.branch = parent.children > 0 or nil
    parent.children = parent.children + 1
    write(ids[2], parent)
  end
  write(ids[1], link)
  redis.call('HINCRBY', links, 'bytes', bytes)

  -- The chain gets the highest scores, its first response highest, so it is dropped last and from its end.
  local time = redis.call('TIME')
  local now = time[1] * 1e6 + time[2]
  local highest = tonumber(redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2]) or 0
  for at, id in ipairs(ids) do
    redis.call('ZADD', order, whole(math.max(now, highest) + at), id)
  end
  for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ttl_ms) end

  while #dropped < MAX_DROPPED do
    local oldest = redis.call('ZRANGE', order, 0, 0, 'WITHSCORES')
    local fits = tonumber(redis.call('HGET', links, 'bytes')) <= tonumber(tenant_bytes)
    if oldest[1] == ids[1] or (fits and tonumber(oldest[2]) > now - ttl_ms * 1000) then break end
    drop(oldest[1])
  end
  return {'saved', unpack(dropped)}
end

-- KEYS[3] is the response's record. Returns 1 if it existed, then the dropped ids.
function operations.delete(id)
  local link = read(id)
  if not link or link.deleted or redis.call('EXISTS', KEYS[3]) == 0 then return {0} end
  if link.children > 0 then
    link.deleted = true
    write(id, link)
  else
    redis.call('UNLINK', KEYS[3])
    drop(id)
  end
  return {1, unpack(dropped)}
end

return operations[ARGV[1]](unpack(ARGV, 2))
