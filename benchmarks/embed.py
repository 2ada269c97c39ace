"""The CPU that 10,000 vectors of 1,536 numbers take, beside the openai SDK.

Run as a program, this is the server: python -m benchmarks.embed PORT.
"""

import base64
import http.server
import json
import random
import struct
import sys
import time

from .harness import TOKEN, in_turns, medians, report, serving

COUNT, SIZE, PER_REQUEST = 10_000, 1536, 2048


def cpu_seconds(client, url):
    """Imports and a first call are left out. Each client ends with lists of floats."""
    if client == "reasonix":
        import reasonix

        provider = reasonix.connect("openai/m", base_url=url, api_key=TOKEN)

        def embed(texts):
            return provider.embed(texts).vectors
    else:
        import openai

        create = openai.OpenAI(base_url=url, api_key=TOKEN).embeddings.create

        def embed(texts):
            batches = (texts[at : at + PER_REQUEST] for at in range(0, len(texts), PER_REQUEST))
            return [row.embedding for b in batches for row in create(model="m", input=b).data]

    embed(["warm"])
    texts = [f"This is passage number {number} of the collection." for number in range(COUNT)]
    start = time.process_time()
    vectors = embed(texts)
    seconds = time.process_time() - start
    assert len(vectors) == COUNT and all(len(vector) == SIZE for vector in vectors)
    assert type(vectors[-1][-1]) is float
    return seconds


def run(_=None):
    with serving(sys.executable, "-m", "benchmarks.embed") as (url, _):
        ours, theirs = medians(in_turns(cpu_seconds, ["reasonix", "openai"], f"{url}/v1"))
    figures = f"reasonix {ours:.2f} s, openai {theirs:.2f} s"
    report(f"CPU for {COUNT:,} vectors of {SIZE:,}", figures, ours / theirs, at_most=1)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert asked["encoding_format"] == "base64"
        numbers = struct.pack(f"<{SIZE}f", *(random.gauss(0, 0.03) for _ in range(SIZE)))
        vector, count = base64.b64encode(numbers).decode(), len(asked["input"])
        data = [{"object": "embedding", "index": i, "embedding": vector} for i in range(count)]
        usage = {"prompt_tokens": count, "total_tokens": count}
        body = json.dumps({"object": "list", "model": "m", "data": data, "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
