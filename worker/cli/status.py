"""`bucketline status`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from config.settings import load_settings
from worker.cli.terminal import plain, show_table
from worker.queue.fleet import Fleet
from worker.queue.stranded import find_stranded

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(
    as_json: AsJson = False,
    queue: Annotated[
        list[str] | None, typer.Option(help="Also count a queue that no node has used.")
    ] = None,
) -> None:
    """Show queue depths, scheduled and leased jobs, dead letters and each node's models."""
    fleet = Fleet.of(load_settings())
    found, stranded = fleet.status(queue or ()), find_stranded(fleet, queue or ())
    found |= {"stranded": stranded.lists, "warnings": found["warnings"] + stranded.warnings}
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
            ("node", "model", "source", "state", "runtime", "precision", "digest", "fill"),
            (
                (
                    node["name"],
                    f"{model['family']} {model['name']}",
                    *(model.get(key) for key in ("source", "state", "runtime", "precision")),
                    model.get("digest", "")[:12],
                    model.get("fill") and f"{model['fill']:.0%}",
                )
                for node in nodes
                for model in node["models"]
            ),
        )
    for node in nodes:
        for model in node["models"]:
            for note in _notes(model):
                print(plain(f"{node['name']}, {model['family']} {model['name']}: {note}"))
    for warning in found["warnings"]:
        print(f"warning: {plain(warning)}")


def _notes(model: dict[str, Any]) -> Iterator[str]:
    if model.get("step"):
        yield model["step"]
    if model.get("runtime") == "coreml" and model.get("devices"):
        yield ", ".join(f"{function} on {device}" for function, device in model["devices"].items())
    for reason in model.get("passed_over", ()):
        yield f"passed over {reason}"
