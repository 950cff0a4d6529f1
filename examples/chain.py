"""Stock Celery: find the ticket that best fits a query, then classify it.

A chain passes each result on as the next task's first argument. A ranking is not a text, so a
small task of this service stands between the two. Start its worker beside a Bucketline node:

    celery -A examples.chain worker -Q service
    python -m examples.chain
"""

import os

from celery import Celery

URL = os.environ.get("BUCKETLINE_REDIS_URL", "redis://localhost:6379/0")
app = Celery("service", broker=URL, backend=URL)


@app.task(name="service.best_text")
def best_text(ranking: dict) -> str:
    return ranking["results"][0]["document"]["text"]


if __name__ == "__main__":
    tickets = ["I forgot my password.", "My parcel has not been delivered.", "The app crashes."]
    rerank = app.signature(
        "tasks.rerank",
        kwargs={"query": "parcel delivery", "documents": tickets, "return_documents": True},
    )
    classify = app.signature(
        "tasks.classify", kwargs={"tasks": {"topic": ["login", "shipping", "bug"]}, "model": "toy"}
    )
    flow = rerank | best_text.s().set(queue="service") | classify
    print(flow.delay().get(timeout=120)["results"]["topic"]["label"])
