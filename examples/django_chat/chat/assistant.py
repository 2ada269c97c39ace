"""The agent and its runs. Both are made once, and serve every user."""

import datetime

from django.conf import settings
from django.db import connections
from django.utils import timezone

import reasonix
from reasonix.web import Runs, UnknownRunError

from . import scripted
from .models import Exchange, spent_this_month


def my_orders(context: reasonix.Context) -> list[dict]:
    """List the customer's orders."""
    # The user comes from the request, so nothing that the model says can reach another's rows.
    return list(context.data.orders.values("id", "item", "dollars", "refunded"))


def refund(order: int, context: reasonix.Context) -> str:
    """Refund an order in full."""
    if not context.data.orders.filter(id=order, refunded=False).update(refunded=True):
        raise reasonix.ToolError(f"The customer has no order {order} that can be refunded.")
    return f"Order {order} is refunded."


model = reasonix.connect(settings.CHAT_MODEL) if settings.CHAT_MODEL else scripted.model()
agent = reasonix.Agent(
    model,
    tools=[my_orders, refund],
    system="You help the customers of a small shop. Be brief, and write plain text.",
    max_tokens=2000,
)
runs = Runs(settings.CHAT_RUNS)


def start(exchange, decision):
    """Begin to answer `exchange`. `decision` is on the call that was waiting, or None."""
    user = exchange.user
    earlier = user.exchanges.filter(cleared=False, number__lt=exchange.number)
    history = [message for each in earlier for message in each.messages]
    left = max(0, settings.CHAT_MONTHLY_CAP - spent_this_month(user))
    # A decision is for that one call, not for any that the model makes next.
    decisions = [] if decision is None else [decision]

    def approve(call):
        if call.name == "my_orders":
            return True
        if not decisions:
            raise reasonix.ApprovalPending
        return decisions.pop()

    def work(cancel):
        messages = history + exchange.messages
        return agent.stream(messages, cancel=cancel, data=user, approve=approve, max_cost=left)

    def on_end(ending):
        try:
            Exchange.objects.filter(pk=exchange.pk).update(**outcome(ending, len(history)))
        finally:
            connections.close_all()  # Django does so only for the threads of requests.

    run = runs.start(work, owner=user.pk, on_end=on_end)
    Exchange.objects.filter(pk=exchange.pk).update(run=run)


def outcome(ending, known):
    """Return the fields to save. A result and an error both have the history and the cost."""
    fields = {"running": False}
    if isinstance(ending, reasonix.ApprovalPending):
        fields["call_json"] = reasonix.dumps(ending.call)
    elif isinstance(ending, Exception):
        fields["error"] = type(ending).__name__
    if getattr(ending, "messages", None):
        added = list(ending.messages[known:])
        if isinstance(ending, reasonix.CancelledError) and ending.partial.text:
            added.append(reasonix.Message("assistant", ending.partial.text))
        fields["messages_json"] = reasonix.dumps(added)
    if usage := getattr(ending, "usage", None):
        fields.update(cost=usage.cost or 0, estimated=usage.estimated)
    return fields


def latest(user):
    """Return the user's last exchange, if any. If its worker died, it is ended here."""
    last = user.exchanges.last()
    if last and last.running and is_over(last):
        lost = user.exchanges.filter(pk=last.pk, running=True)
        lost.update(running=False, error="StreamInterruptedError")
        last.refresh_from_db()
    return last


def is_over(exchange):
    try:
        return runs.done(exchange.run, owner=exchange.user_id)
    except UnknownRunError:  # It is long gone, or else it is only just starting.
        return timezone.now() - exchange.created > datetime.timedelta(seconds=15)
