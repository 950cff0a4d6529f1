"""Bucketline's own client. Needs a running node; see docs/jobs.md."""

from bucketline import Client, InvalidJob, SamplePrompt

with Client() as client:  # reads BUCKETLINE_REDIS_URL
    documents = ["We are closed on Sundays.", "A refund takes five working days."]
    ranking = client.rerank("How long does a refund take?", documents, top_n=1)
    print(documents[ranking.results[0].index])

    handle = client.submit.classify(
        "I forgot my password", {"topic": ["billing", "login"]}, model="toy"
    )
    print(handle.result(timeout=60).results["topic"])

    draws = (
        SamplePrompt(
            task="fold_towel",
            canonical="Fold the towel.",
            episode_uid="ep-1",
            frame_index=frame,
            bank="toy",
        )
        for frame in range(1000)
    )
    prompts = {finished.result().prompt for finished in client.stream(draws)}
    print(len(prompts), "different prompts")

    try:
        client.rerank("a query", "not a list")
    except InvalidJob as error:
        print(error)
