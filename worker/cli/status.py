"""`bucketline status`."""

import json
from typing import Annotated

import typer

from config.settings import load_settings
from worker.cli.terminal import plain, show_table
from worker.queue.fleet import Fleet

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(
    as_json: AsJson = False,
    queue: Annotated[
        list[str] | None, typer.Option(help="Also count a queue that no node has used.")
    ] = None,
) -> None:
    """Show queue depths, scheduled and leased jobs, dead letters and each node's models."""
    found = Fleet(load_settings().address.connect()).status(queue or ())
    if as_json:
        print(json.dumps(found))
        return
    nodes = found["nodes"]
    show_table(("queue", "waiting"), found["queues"].items())
    counts = (
        f"{found[key]} {key.replace('_', ' ')}" for key in ("scheduled", "leased", "dead_letters")
    )
    print(*counts, f"{len(nodes)} nodes\n", sep=", ")
    if nodes:
        show_table(
            ("node", "state", "queues", "runtime", "seed", "leased", "jobs/s"),
            (
                (
                    node["name"],
                    "alive" if node["alive"] else "lease ended",
                    ",".join(node["queues"]),
                    *(node[key] for key in ("runtime", "seed", "leased", "jobs_per_second")),
                )
                for node in nodes
            ),
        )
        show_table(
            ("node", "model", "source", "state", "precision", "digest", "fill"),
            (
                (
                    node["name"],
                    f"{model['family']} {model['name']}",
                    *(model.get(key) for key in ("source", "state", "precision")),
                    model.get("digest", "")[:12],
                    model.get("fill") and f"{model['fill']:.0%}",
                )
                for node in nodes
                for model in node["models"]
            ),
        )
    for warning in found["warnings"]:
        print(f"warning: {plain(warning)}")
