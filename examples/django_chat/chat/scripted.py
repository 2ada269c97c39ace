"""A stand-in for a model, so that the example runs without a key. Leave it out of your copy."""

import json
import re

import reasonix
from reasonix.testing import ScriptedProvider, call, cut, finish, pause

TALK = (
    "I am a scripted model, so this is all that I can say, but I say it slowly. That gives you "
    "time to refresh the page, which loses nothing, or to open it in a second tab, which follows "
    "along, or to press Stop, which ends the answer on the server.\n\n"
    "Ask about your orders, and I call a tool that sees only yours. Ask for a refund, and I wait "
    "for your approval. Ask me to drop the line, and you will see a cut answer erased and replayed."
    "\n\nFor a real model, set OPENAI_API_KEY or CHAT_MODEL."
)


def model():
    dropped = []

    def reply(request):
        last = request.messages[-1]
        asked = last.text.lower()
        if last.role == "tool":
            return spoken(request, report(last))
        if "refund" in asked:
            number = re.search(r"\d{1,9}", asked)
            return called(request, "refund", order=int(number[0]) if number else 1)
        if "order" in asked:
            return called(request, "my_orders")
        if "drop" in asked and request.messages not in dropped:
            dropped.append(request.messages)
            return [*spoken(request, "This answer is about to be cut off in the mid")[:-1], cut()]
        return spoken(request, TALK)

    provider = ScriptedProvider(reply)
    provider.price = reasonix.Price(input=3, output=15)
    return provider


def report(result):
    if result.is_error:
        return f"I could not do that. {result.text}"
    if not result.text.startswith("["):
        return result.text
    lines = ["Here is what you have ordered."]
    for row in json.loads(result.text):
        note = ", refunded" if row["refunded"] else ""
        lines.append(f"Order {row['id']}: {row['item']}, ${row['dollars']}{note}")
    return "\n".join(lines)


def spoken(request, text):
    steps = [step for word in re.findall(r"\S+\s*", text) for step in (pause(0.06), word)]
    return [*steps, billed(request, text)]


def called(request, name, **arguments):
    return [pause(0.3), call(name, arguments), billed(request, name)]


def billed(request, text):
    prompt = sum(len(message.text) for message in request.messages)
    return finish(usage=reasonix.Usage(100 + prompt // 4, len(text) // 4))
