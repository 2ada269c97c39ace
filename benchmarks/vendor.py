"""A fast model server with events as large as a vendor's. The last message is its script.

A script is JSON: ``chunks`` to send, at ``rate`` a second (else at once), as tool ``arguments``
or as text that is ``word``; then ``end`` is finish, cut, reset, fail or hang. ``refuse`` is a
status to answer with. GET /closed tells when each hanging ``word`` lost its client.
"""

import asyncio
import contextlib
import functools
import json
import re
import socket
import struct
import sys
import time

ENVELOPE = {
    "id": "chatcmpl-" + "x" * 29,
    "object": "chat.completion.chunk",
    "created": 1790000000,
    "model": "gpt-6-luna-2026-10",
    "service_tier": "default",
    "system_fingerprint": "fp_0123456789",
}
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"

closed = {}


def framed(event):
    name = f"event: {event['type']}\n" if "type" in event and event != "[DONE]" else ""
    text = event if event == "[DONE]" else json.dumps(event, separators=(",", ":"))
    data = f"{name}data: {text}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(data), data)


def delta(finish=None, **fields):
    choice = {"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish}
    return framed({**ENVELOPE, "choices": [choice], "usage": None, "obfuscation": "abcdefg"})


@functools.lru_cache(100)
def chat(word, arguments):
    """Return what opens an answer, each of its chunks, and what ends it."""

    def fragment(text, **more):
        return delta(tool_calls=[{"index": 0, "function": {"arguments": text, **more}}])

    usage = {"prompt_tokens": 9, "completion_tokens": 9, "total_tokens": 18}
    end = delta("stop") + framed({**ENVELOPE, "choices": [], "usage": usage}) + framed("[DONE]")
    if arguments:
        return fragment('{"text":"', name="save"), fragment(word), fragment('"}') + end
    return delta(role="assistant", content=""), delta(content=word), end


@functools.lru_cache(100)
def messages(word, arguments):
    usage = {"input_tokens": 9, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "usage": usage}
    opening = framed({"type": "message_start", "message": {**message, "model": "claude"}})
    block = {"type": "text", "text": ""}
    opening += framed({"type": "content_block_start", "index": 0, "content_block": block})
    text = {
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "text_delta", "text": word},
    }
    last = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
    ends = [{"type": "content_block_stop", "index": 0}, last, {"type": "message_stop"}]
    return opening, framed(text), b"".join(map(framed, ends))


def whole(status, value):
    body = json.dumps(value).encode()
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


async def answer(head, body, reader, writer):
    content = json.loads(body)["messages"][-1]["content"]
    script = json.loads(content if isinstance(content, str) else content[0]["text"])
    if "refuse" in script:
        writer.write(whole(script["refuse"], {"error": "refused"}))
        return
    word, count, end = script.get("word", " token"), script.get("chunks", 1), script.get("end")
    wire = messages if b"/messages" in head else chat
    opening, piece, closing = wire(word, script.get("arguments", False))
    # litellm refuses a model that repeats one chunk.
    other = wire(script.get("word", " other"), script.get("arguments", False))[1]
    data = HEAD + opening
    if rate := script.get("rate"):
        start = time.monotonic()
        for number in range(1, count + 1):
            writer.write(data + (piece if number % 2 else other))
            await writer.drain()
            await asyncio.sleep(start + number / rate - time.monotonic())
            data = b""
    else:
        data += (piece + other) * (count // 2) + piece * (count % 2)
    failure = framed({"error": {"code": 503, "message": "overloaded"}}) + END
    writer.write(data + {None: closing + END, "cut": END, "fail": failure}.get(end, b""))
    await writer.drain()
    if end == "hang":
        try:
            await reader.read()
        finally:
            closed[word] = time.monotonic()
    elif end == "reset":
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.transport.abort()


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"GET"):
                writer.write(whole(200, closed))
            else:
                size = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
                await answer(head, await reader.readexactly(size), reader, writer)
    except (OSError, EOFError):
        writer.close()
        with contextlib.suppress(OSError):
            await writer.wait_closed()


async def main(port):
    await (await asyncio.start_server(serve, "127.0.0.1", port, backlog=4096)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
