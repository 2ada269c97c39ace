"""The keys of a Redis store, and the Lua scripts that change them atomically.

Scripts use the server's clock, so replicas need not agree on the time. Every key starts with
``reasonix:``. A period is a day, a month or "" (ever), and money is in the store's units.

=========================  ======================================================================
``version``                The oldest format whose readers can use this store
``tokens``                 Hash: digest to the token's JSON
``names``                  Hash: name to digest, for tokens that are not revoked
``accounts``               Hash: name to the account that its next token takes over
``spent``                  Hash: account to model tokens
``spending:ACCOUNT``       Hash: period to money
``users:ACCOUNT:PERIOD``   Hash: end user to money
``requests:ACCOUNT``       Sorted set: leases by the time of their request
``slots:ACCOUNT``          Sorted set: leases by the time at which they lapse
``reserved:ACCOUNT``       Sorted set: "LEASE TOKENS UNITS", as ``slots``
``reserved:ACCOUNT:USER``  The same, for one end user
``settled:LEASE``          Set for a while, so that a repeated charge counts once
``days``                   Set: the days that have usage
``usage:KEYS:PERIOD``      Hash: a column and the values of KEYS, a line each, to a count
``failures:NAME``          List: a token's failures as JSON, newest first. Its 401s are under
                           ``NAME 401``
``failing``                Set: the names that have such a list
``strangers``              Hash: day to requests with an unknown token
``health``                 Set for a while by ``/healthz``, and never read
``usage``, ``costs``       Formats 1 and 2. Hash: JSON of [day, token, model, column] to a count
=========================  ======================================================================

Format 2 only added keys. Format 3 keeps usage by period, so that a report reads only what it needs.
`MIGRATE` runs before each report, since replicas of 0.2 may still be adding to the old hashes.
"""

from __future__ import annotations

_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"

STATE = """
local digest = redis.call('HGET', 'reasonix:names', ARGV[1]) or ''
local state = {digest, redis.call('HGET', 'reasonix:tokens', digest) or '',
    redis.call('HGET', 'reasonix:accounts', ARGV[1]) or ''}
"""
SWAP = f"""{STATE}
local name, new, stored, account = ARGV[1], unpack(ARGV, 5)
for i = 1, 3 do if state[i] ~= ARGV[i + 1] then return 0 end end
if digest ~= '' and digest ~= new then redis.call('HSET', 'reasonix:accounts', name, account) end
if new == '' then return redis.call('HDEL', 'reasonix:names', name) end
redis.call('HSET', 'reasonix:tokens', new, stored)
redis.call('HSET', 'reasonix:names', name, new)
return 1
"""
FIND = """
local stored = redis.call('HGET', 'reasonix:tokens', ARGV[1])
if not stored then return false end
local live = redis.call('HGET', 'reasonix:names', cjson.decode(stored).name) == ARGV[1]
return {stored, live and 0 or 1}
"""
ADMIT = f"""{_NOW}
local account, lease, share, period, user = unpack(ARGV, 1, 5)
local window, term = tonumber(ARGV[6]), tonumber(ARGV[7])
local per_minute, streams = tonumber(ARGV[11]), tonumber(ARGV[12])
local requests, slots = 'reasonix:requests:' .. account, 'reasonix:slots:' .. account
local reserved = 'reasonix:reserved:' .. account
local function left(limit, key, field)
    return (tonumber(limit) or math.huge) - (redis.call('HGET', 'reasonix:' .. key, field) or 0)
end
local function has_room(key, tokens_left, units_left)
    redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
    for _, other in ipairs(redis.call('ZRANGE', key, 0, -1)) do
        local tokens, units = string.match(other, ' (%d+) (%d+)$')
        tokens_left, units_left = tokens_left - tokens, units_left - units
    end
    return tokens_left > 0 and units_left > 0
end
local tokens_left = left(ARGV[8], 'spent', account)
local units_left = left(ARGV[9], 'spending:' .. account, period)
local user_left = left(ARGV[10], 'users:' .. account .. ':' .. period, user)
if tokens_left <= 0 then return {{'budget', '0'}} end
if units_left <= 0 then return {{'spend', '0'}} end
if user_left <= 0 then return {{'user_spend', '0'}} end
if share ~= '' and not has_room(reserved, tokens_left, units_left) then
    return {{'reserved', '1'}}
end
if user ~= '' and not has_room(reserved .. ':' .. user, math.huge, user_left) then
    return {{'user_reserved', '1'}}
end
redis.call('ZREMRANGEBYSCORE', requests, '-inf', now - window)
redis.call('ZREMRANGEBYSCORE', slots, '-inf', now)
if per_minute and redis.call('ZCARD', requests) >= per_minute then
    local oldest = redis.call('ZRANGE', requests, 0, 0, 'WITHSCORES')[2]
    return {{'per_minute', tostring(oldest + window - now)}}
end
if streams and redis.call('ZCARD', slots) >= streams then return {{'streams', '1'}} end
if per_minute then redis.call('ZADD', requests, now, lease) end
if streams then redis.call('ZADD', slots, now + term, lease) end
if share ~= '' then redis.call('ZADD', reserved, now + term, share) end
if user ~= '' then redis.call('ZADD', reserved .. ':' .. user, now + term, share) end
return {{'', '0'}}
"""
# After the term, the arguments come in threes: a lease, a set, and its member there.
RENEW = f"""{_NOW}
for i = 2, #ARGV, 3 do
    if redis.call('EXISTS', 'reasonix:settled:' .. ARGV[i]) == 0 then
        redis.call('ZADD', 'reasonix:' .. ARGV[i + 1], now + ARGV[1], ARGV[i + 2])
    end
end
"""
# Amounts stay text, since Lua's numbers would round them. A float cannot overflow.
_COUNT = r"""
local function add(key, field, amount)
    redis.call('HINCRBYFLOAT', 'reasonix:' .. key, field, amount)
end
local function count(day, token, model, user, column, amount)
    local function under(key, ...)
        add('usage:' .. key, table.concat({column, ...}, '\n'), amount)
    end
    redis.call('SADD', 'reasonix:days', day)
    under('token,model:' .. day, token, model)
    under('model:' .. day, model)
    under('token:' .. day, token)
    if #day > 7 then under('token:' .. day:sub(1, 7), token) end
    if user ~= '' then under('token,user,model:' .. day, token, user, model) end
end
"""
SETTLE = f"""{_COUNT}
local account, lease, share, user, day, token, model, tokens, units = unpack(ARGV, 1, 9)
redis.call('ZREM', 'reasonix:slots:' .. account, lease)
redis.call('ZREM', 'reasonix:reserved:' .. account, share)
if user ~= '' then redis.call('ZREM', 'reasonix:reserved:' .. account .. ':' .. user, share) end
if not redis.call('SET', 'reasonix:settled:' .. lease, 1, 'NX', 'EX', 3600) then return end
add('spent', account, tokens)
for _, period in ipairs({{day, day:sub(1, 7), ''}}) do
    add('spending:' .. account, period, units)
    if user ~= '' then add('users:' .. account .. ':' .. period, user, units) end
end
for i = 10, #ARGV, 2 do count(day, token, model, user, ARGV[i], ARGV[i + 1]) end
"""
# Moves one page of an old hash, and returns the cursor. After those two, the arguments come in
# pairs: a column's old name, and its new one.
MIGRATE = f"""{_COUNT}
local key, columns = 'reasonix:' .. ARGV[1], {{}}
for i = 3, #ARGV, 2 do columns[ARGV[i]] = ARGV[i + 1] end
local cursor, page = unpack(redis.call('HSCAN', key, ARGV[2], 'COUNT', 500))
for i = 1, #page, 2 do
    local day, token, model, column = unpack(cjson.decode(page[i]))
    if columns[column] and redis.call('HEXISTS', key, page[i]) == 1 then
        count(day, token, model, '', columns[column], page[i + 1])
        redis.call('HDEL', key, page[i])
    end
end
return cursor
"""
# One JSON text is read many times faster than the protocol's nested lists.
READ_HASHES = """
local hashes = {}
for i, key in ipairs(ARGV) do hashes[i] = redis.call('HGETALL', 'reasonix:' .. key) end
return cjson.encode(hashes)
"""
ADD_FAILURES = """
local most, day, strangers = unpack(ARGV, 1, 3)
if strangers ~= '0' then redis.call('HINCRBY', 'reasonix:strangers', day, strangers) end
for i = 4, #ARGV, 2 do
    local key = 'reasonix:failures:' .. ARGV[i]
    redis.call('SADD', 'reasonix:failing', ARGV[i])
    redis.call('LREM', key, 1, ARGV[i + 1])  -- In case this is a second try.
    redis.call('LPUSH', key, ARGV[i + 1])
    redis.call('LTRIM', key, 0, most - 1)
end
"""
READ_FAILURES = """
local lists = {}
for i, name in ipairs(redis.call('SMEMBERS', 'reasonix:failing')) do
    lists[i] = table.concat(redis.call('LRANGE', 'reasonix:failures:' .. name, 0, -1), ',')
end
return '[[' .. table.concat(lists, '],[') .. ']]'
"""
