"""`bucketline dead`."""

import json
import sys
from typing import Annotated, Any

import typer

from bucketline.errors import BucketlineError, quoted
from config.settings import load_settings
from worker.cli.status import AsJson
from worker.cli.terminal import say, show_table
from worker.queue.fleet import Fleet

app = typer.Typer(help="Messages kept because they could not be read or run.", no_args_is_help=True)
Names = Annotated[list[str] | None, typer.Argument(help="Letters or job ids.")]
Everything = Annotated[bool, typer.Option("--all", help="Every dead letter.")]


def _fleet() -> Fleet:
    return Fleet.of(load_settings())


def _choose(fleet: Fleet, names: list[str] | None, everything: bool) -> list[dict[str, Any]]:
    if bool(names) == everything:
        raise BucketlineError("name some letters or job ids, or pass --all")
    letters, wanted = fleet.dead_letters(), set(names or ())
    if unknown := wanted - {letter[key] for letter in letters for key in ("letter", "id")}:
        raise BucketlineError(f"there is no dead letter {quoted(min(unknown))}")
    return [each for each in letters if everything or wanted & {each["letter"], each["id"]}]


@app.command("list")
def list_letters(as_json: AsJson = False) -> None:
    """List the dead letters, oldest first."""
    letters = _fleet().dead_letters()
    if as_json:
        print(json.dumps(letters))
    elif letters:
        columns = ("letter", "time", "queue", "id", "error", "reason")
        show_table(columns, ([letter[key] for key in columns] for letter in letters))
    else:
        say("there are no dead letters")


@app.command()
def show(name: Annotated[str, typer.Argument(help="A letter or a job id.")]) -> None:
    """Print a message: byte for byte into a pipe or file, escaped on a terminal."""
    fleet = _fleet()
    message = fleet.message(_choose(fleet, [name], everything=False)[-1])
    sys.stdout.buffer.write(repr(message).encode() + b"\n" if sys.stdout.isatty() else message)


@app.command()
def replay(names: Names = None, everything: Everything = False) -> None:
    """Put messages back on the queues they came from."""
    fleet = _fleet()
    letters = _choose(fleet, names, everything)
    for letter in letters:
        fleet.replay(letter)
    say(f"replayed {len(letters)}")


@app.command()
def purge(names: Names = None, everything: Everything = False) -> None:
    """Delete messages for good."""
    fleet = _fleet()
    letters = _choose(fleet, names, everything)
    for letter in letters:
        fleet.purge(letter)
    say(f"purged {len(letters)}")
