"""Two Celery tasks. Run: OPENAI_API_KEY=... celery -A celery_task worker"""

import os
from typing import Literal

import celery

import reasonix
from reasonix.web import Runs

url = os.environ.get("REDIS_URL", "redis://localhost")
app = celery.Celery("celery_task", broker=url, backend=url)

# With "broker/NAME" here, the token's limits hold across all workers on all machines.
model = reasonix.connect(os.environ.get("MODEL", "openai/gpt-6-luna"))
agent = reasonix.Agent(model, system="Classify the mood of the review.")


@app.task(bind=True, max_retries=20)
def classify(self, review):
    try:
        return agent.run(review, output=Literal["happy", "unhappy"], timeout=120).output
    except reasonix.RateLimitError as error:
        if error.code == "insufficient_quota":
            raise
        raise self.retry(exc=error, countdown=error.retry_after or 30) from None


runs = Runs(url)


@app.task(ignore_result=True)
def answer(run, question):
    """A view gets `run` from runs.new_id(), queues this task, and serves runs.sse(run)."""
    runs.run(lambda cancel: reasonix.Agent(model).stream(question, cancel=cancel), id=run)
