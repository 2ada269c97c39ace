"""A chat that streams, survives a refresh, stops from any worker, and asks before it pays.

Run: OPENAI_API_KEY=... gunicorn --preload --workers 4 --threads 32 flask_chat:app
It has no login: add yours, and pass the user's id to `runs` as the owner.
"""

import contextlib
import secrets
import sqlite3

import flask

import reasonix
from reasonix.web import Runs, UnknownRunError


def refund(order: int, cents: int) -> str:
    """Refund part of an order."""
    return f"Refunded {cents} cents of order {order}."


app = flask.Flask(__name__, template_folder=".")
app.register_error_handler(UnknownRunError, lambda error: ("", 404))
model = reasonix.connect("openai/gpt-6-luna")
agent, runs = reasonix.Agent(model, tools=[refund]), Runs("runs.db")


def sql(statement, *values):
    with contextlib.closing(sqlite3.connect("chats.db")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS chats (ticket PRIMARY KEY, messages)")
        return db.execute(statement, values).fetchall()


@app.post("/chat")
def chat():
    asked, messages, ticket = flask.request.json, [], secrets.token_urlsafe()
    if asked.get("ticket"):  # It works once, so a double click cannot refund twice.
        rows = sql("DELETE FROM chats WHERE ticket = ? RETURNING messages", asked["ticket"])
        messages = reasonix.loads(rows[0][0]) if rows else flask.abort(410)
    if "text" in asked:
        messages.append(reasonix.Message("user", asked["text"]))
    decisions = [] if "text" in asked else [asked.get("allow") is True]

    def approve(call):
        if not decisions:  # A decision is for the one call that was waiting.
            raise reasonix.ApprovalPending
        return decisions.pop()

    def save(ending):  # The history stays here: a browser that held it could forge a call.
        history = getattr(ending, "messages", None) or messages
        sql("INSERT INTO chats VALUES (?, ?)", ticket, reasonix.dumps(history))

    run = runs.start(lambda stop: agent.stream(messages, cancel=stop, approve=approve), on_end=save)
    return {"run": run, "ticket": ticket}


@app.route("/runs/<run>", methods=["GET", "DELETE"])
def follow_or_stop(run):
    if flask.request.method == "DELETE":
        runs.stop(run)
        return "", 204
    return runs.sse(run, after=flask.request.headers.get("Last-Event-ID")), runs.headers()


@app.get("/")
def page():
    return flask.render_template("flask_chat.html")
