"""The wait for the first chunk, when one request in twenty stalls before its first token.

Two servers behave alike, and each request draws its own lot: a hedge can stall too.
"""

import concurrent.futures
import functools
import os
import random
import statistics
import time

from .clients import KEY
from .harness import in_process, report

CALLS, THREADS = 1000, 16
STALLING, STALL, USUAL = 0.05, 5.0, 0.05
#: Seconds after which the pool hedges, and the router that has a timeout gives up.
PATIENCE = 0.4
QUESTION = [{"role": "user", "content": "hi"}]


def hedged_pool(urls):
    from reasonix import Pool, Text, connect

    pool = Pool([connect("openai/m", base_url=url, api_key=KEY) for url in urls], hedge=PATIENCE)
    return lambda: (chunk.text for chunk in pool.stream(QUESTION) if isinstance(chunk, Text))


def openai_sdk(urls):
    from openai import OpenAI

    create = OpenAI(base_url=urls[0], api_key=KEY).chat.completions.create
    return lambda: _contents(create(model="m", messages=QUESTION, stream=True))


def litellm_router(urls, **options):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Else importing it fetches prices.
    import litellm

    litellm.suppress_debug_info = True
    models = [
        {
            "model_name": "m",
            "litellm_params": {"model": "openai/m", "api_base": url, "api_key": KEY},
        }
        for url in urls
    ]
    router = litellm.Router(models, **options)
    return lambda: _contents(router.completion("m", QUESTION, stream=True))


CLIENTS = {
    "hedged pool": hedged_pool,
    "openai SDK": openai_sdk,
    "litellm's router": litellm_router,
    "litellm's router with stream_timeout": functools.partial(
        litellm_router, stream_timeout=PATIENCE, num_retries=2, disable_cooldowns=True
    ),
}
#: The clients that the target names.
PEERS = ("openai SDK", "litellm's router")


def _contents(chunks):
    return (text for chunk in chunks for c in chunk.choices if (text := c.delta.content))


def waits(client, urls, calls):
    """Return the seconds to each call's first text, or None for a call that failed."""
    ask = CLIENTS[client](urls)

    def call(number):
        start = time.monotonic()
        try:
            texts = ask()
            first, seconds = next(texts), time.monotonic() - start
            rest = "".join(texts)
        except Exception:  # noqa: BLE001  (Each client has errors of its own.)
            return None
        assert first + rest == "Hello there."
        return seconds

    call(0)  # To warm up.
    with concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(call, range(calls)))


def measure(client, calls):
    """Return the 99th percentile, and the share of requests beyond one for each call."""
    from reasonix.testing import ScriptedServer, pause, raw

    dice = random.Random(1)

    def answer(request):
        return [raw(b""), pause(STALL if dice.random() < STALLING else USUAL), "Hello", " there."]

    with ScriptedServer(answer) as first, ScriptedServer(answer) as second:
        times = in_process(waits, client, [first.url, second.url], calls)
        extra = (len(first.requests) + len(second.requests)) / (calls + 1) - 1
    answered = [seconds for seconds in times if seconds is not None]
    assert client != "hedged pool" or len(answered) == calls, "the pool lost calls"
    cuts = statistics.quantiles(answered, n=100)
    figures = f"p50 {cuts[49]:.3f} s, p99 {cuts[98]:.3f} s, {extra:.1%} more requests"
    report(f"tail, {client}", f"{figures}, {calls - len(answered)} of {calls} calls failed")
    return cuts[98], extra


def run(url=None, calls=CALLS):
    figures = {client: measure(client, calls) for client in CLIENTS}
    ours, extra = figures["hedged pool"]
    for peer in PEERS:
        theirs = figures[peer][0]
        report(f"tail p99 against {peer}", f"{ours:.3f} s, {theirs:.3f} s", ours / theirs, 0.2)
    report("tail, the pool's extra requests", f"{extra:.1%}", extra, 0.1)
