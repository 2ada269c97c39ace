from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.db import connection
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

import reasonix
from reasonix.web import UnknownRunError

from .assistant import latest, runs, start
from .models import spent_this_month


@login_required
def page(request):
    user, last = request.user, latest(request.user)
    shown = user.exchanges.filter(cleared=False, number__lt=last.number) if last else []
    exchanges = [*shown, last] if last and not last.cleared else []
    money = {"spent": spent_this_month(user), "cap": settings.CHAT_MONTHLY_CAP}
    context = {"user": user, "last": last, "exchanges": exchanges, **money}
    return render(request, "chat.html", context)


@require_POST
@login_required
def send(request):
    """Take a question, or a decision on the call that waits."""
    last, text = latest(request.user), request.POST.get("text", "").strip()
    number = last.number + 1 if last else 1
    decision = {"allow": True, "deny": False}.get(request.POST.get("decision"))
    if request.POST.get("number") != str(number) or (last and last.running):
        return HttpResponse("The chat has moved on. Please try again.", status=409)
    if not (text if decision is None else last and last.call):
        return HttpResponse("There is nothing to answer.", status=400)
    added = reasonix.dumps([reasonix.Message("user", text)] if decision is None else [])
    exchanges = request.user.exchanges
    exchange, new = exchanges.get_or_create(number=number, defaults={"messages_json": added})
    if new:
        start(exchange, decision)
    return redirect("page")


@login_required
def events(request, run):
    try:
        body = runs.sse(run, after=request.headers.get("Last-Event-ID"), owner=request.user.pk)
    except reasonix.ConfigError:  # An unknown run, another user's, or an id that we never sent.
        raise Http404 from None
    connection.close()  # Else it is held for as long as the answer takes.
    return StreamingHttpResponse(body, headers=runs.headers())


@require_POST
@login_required
def stop(request, run):
    try:
        runs.stop(run, owner=request.user.pk)
    except UnknownRunError:
        raise Http404 from None
    return HttpResponse(status=204)


@require_POST
@login_required
def clear(request):
    if not request.user.exchanges.filter(running=True):
        request.user.exchanges.filter(running=False).update(cleared=True)
    return redirect("page")
