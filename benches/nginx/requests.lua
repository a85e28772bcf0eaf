-- A wrk script that sends pipelined requests, whose query strings are keys.
-- Its arguments are the number of keys, and either "sequential" or a random seed.

local PIPELINE_DEPTH = 32
-- Added to each key, so that all keys have one length.
local FIRST_KEY = 10000000

local key_count, is_sequential, request_prefix
local request_count = 0

function init(arguments)
    key_count = tonumber(arguments[1])
    is_sequential = arguments[2] == "sequential"
    math.randomseed(tonumber(arguments[2]) or 0)
    request_prefix = "GET " .. wrk.path .. "?"
end

function request()
    local lines = {}
    for index = 1, PIPELINE_DEPTH do
        local key_index = is_sequential and request_count % key_count or math.random(key_count) - 1
        lines[index] = request_prefix .. (FIRST_KEY + key_index) .. " HTTP/1.1\r\nHost: a\r\n\r\n"
        request_count = request_count + 1
    end
    return table.concat(lines)
end
