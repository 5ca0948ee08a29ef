"""The change log, a stream of session ids that every gateway polls. Unlike pub/sub, it cannot miss a message.

A cursor is the id of an entry, and ids come from the server's clock. So a store that has lost writes no
longer has the entry at a reader's cursor, however much was written since.
"""

from outgate.sessions.errors import StaleCursor
from outgate.sessions.valkey.server import PREFIX, Server
from outgate.sessions.valkey.transactions import OTHER_VERSION, VERSION, VERSION_KEY, Transaction

LIVE, ENDED = f"{PREFIX}live", f"{PREFIX}ended"  # records by id
MOST_AT_ONCE = 10_000  # a reader further behind starts again
_LOG = f"{PREFIX}log"
_KEPT = 100_000

_READ = """
local version, log, live, ended = unpack(KEYS)
local function first(command, from, to) return redis.call(command, log, from, to, 'COUNT', 1)[1] end
-- A replica may be cut off from revocations. This deletes nothing, but only a primary takes it.
if type(redis.pcall('DEL', version .. ':none')) == 'table' then return {'replica'} end
local found = redis.call('GET', version)
if not found then redis.call('SET', version, ARGV[1]) elseif found ~= ARGV[1] then return {'version'} end
if not first('XRANGE', '-', '+') then redis.call('XADD', log, '*', 'id', '') end
if ARGV[2] == '0-0' then return {'read', first('XREVRANGE', '+', '-')[1]} end
local entries = redis.call('XRANGE', log, ARGV[2], '+', 'COUNT', ARGV[3] + 1)
if not entries[1] or entries[1][1] ~= ARGV[2] then
    return {first('XRANGE', '-', ARGV[2]) and 'rewound' or 'behind'}
end
if #entries > tonumber(ARGV[3]) then return {'behind'} end
local reply, seen = {'read', entries[#entries][1]}, {}
for number = 2, #entries do
    local id = entries[number][2][2]
    if not seen[id] then
        seen[id] = true
        reply[#reply + 1] = redis.call('HGET', live, id) or redis.call('HGET', ended, id) or nil
    end
end
return reply
"""


def note_change(transaction: Transaction, id: str) -> None:
    transaction.write("XADD", _LOG, "MAXLEN", "~", _KEPT, "*", "id", id)


async def read_changes(server: Server, cursor: int) -> tuple[list[str], int]:
    """Return the records written after `cursor`, and the next cursor. Cursor 0 returns no records."""
    entry = "{}-{}".format(*divmod(cursor, 1 << 64))
    command = ("EVAL", _READ, 4, VERSION_KEY, _LOG, LIVE, ENDED, VERSION, entry, MOST_AT_ONCE)
    outcome, *rest = await server.ask_urgently(command)
    if outcome == "replica":
        server.reconnect()
        raise server.unavailable("it is a replica, not the primary")
    if outcome == "version":
        raise server.unavailable(OTHER_VERSION)
    if outcome != "read":
        raise StaleCursor(rewound=outcome == "rewound")
    milliseconds, sequence = map(int, rest[0].split("-"))
    return rest[1:], milliseconds << 64 | sequence
