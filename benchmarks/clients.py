"""Each client as a function from a script to its pieces of text. Each imports only its own."""

import json

KEY = "sk-benchmark-0123456789"


def prompt(script):
    return [{"role": "user", "content": json.dumps(script)}]


def reasonix(url, vendor="openai"):
    from reasonix import Text, connect

    provider = connect(f"{vendor}/m", base_url=url, api_key=KEY)
    return lambda **script: (c.text for c in provider.stream(prompt(script)) if isinstance(c, Text))


def reasonix_messages(url):
    return reasonix(url, "anthropic")


def openai(url):
    from openai import OpenAI

    create = OpenAI(base_url=f"{url}/v1", api_key=KEY).chat.completions.create
    return lambda **script: _contents(create(model="m", messages=prompt(script), stream=True))


def anthropic(url):
    from anthropic import Anthropic

    create = Anthropic(base_url=url, api_key=KEY).messages.create

    def texts(**script):
        events = create(model="m", max_tokens=999, messages=prompt(script), stream=True)
        return (event.delta.text for event in events if event.type == "content_block_delta")

    return texts


def litellm(url):
    from litellm import completion

    options = {"model": "openai/m", "api_base": f"{url}/v1", "api_key": KEY, "stream": True}
    return lambda **script: _contents(completion(messages=prompt(script), **options))


def bare(url):
    """requests, sseclient-py and json, with no guarantee at all."""
    import requests
    import sseclient

    session = requests.Session()

    def texts(**script):
        body = {"model": "m", "messages": prompt(script), "stream": True}
        response = session.post(f"{url}/v1/chat/completions", json=body, stream=True)
        for event in sseclient.SSEClient(response.iter_content(None)).events():
            for choice in () if event.data == "[DONE]" else json.loads(event.data)["choices"]:
                if text := choice["delta"].get("content"):
                    yield text

    return texts


def bare_threaded(url):
    """The same, read by a thread and passed through a queue: what that alone costs."""
    import queue
    import threading

    read = bare(url)

    def texts(**script):
        handoff = queue.SimpleQueue()

        def pass_on():
            for text in read(**script):
                handoff.put(text)
            handoff.put(None)

        threading.Thread(target=pass_on).start()
        return iter(handoff.get, None)

    return texts


def _contents(chunks):
    return (text for chunk in chunks for c in chunk.choices if (text := c.delta.content))
