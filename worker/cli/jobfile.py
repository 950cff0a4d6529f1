"""A job file in, one result a line out: what `run` and `submit` share."""

import json
import sys
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, Unpack

from pydantic_core import PydanticSerializationError, to_json
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bucketline.client import Client
from bucketline.errors import BucketlineError, InvalidJob
from bucketline.exchange import Item
from bucketline.options import Options
from worker.cli.terminal import notices, say


class JobFile:
    """JSON lines in UTF-8. `-` is standard input. Blank lines are skipped."""

    def __init__(self, path: Path) -> None:
        self._is_stdin = str(path) == "-"
        # Bad bytes become lone surrogates, and so fail their own line and no other.
        self._text: TextIO = open(  # noqa: SIM115, PTH123
            0 if self._is_stdin else path, encoding="utf-8-sig", errors="surrogateescape"
        )
        self._labels: deque[dict[str, Any]] = deque()  # what ties each result to its job

    def run(self, client: Client, on_wait: Callable[[], None], **options: Unpack[Options]) -> bool:
        """Print each job's end, in order. Returns whether all succeeded."""
        failed = done = 0
        columns = TextColumn("jobs"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        shared = sys.stdout.isatty()  # then results must pass through the bar's console
        progress = Progress(
            *columns,
            console=notices,
            transient=True,
            redirect_stdout=False,
            disable=not notices.is_terminal,
        )

        def waiting() -> None:
            sys.stdout.flush()
            on_wait()

        with self._text, progress:
            bar = progress.add_task("", total=self._count() if notices.is_terminal else None)
            for done, finished in enumerate(
                client.stream(self._jobs(), on_wait=waiting, **options), 1
            ):
                label = self._labels.popleft()
                if error := finished.error:
                    failed += 1
                    say(f"line {label['line']}: {type(error).__name__}: {error}")
                    end = {
                        "status": "FAILURE",
                        "error": {"type": type(error).__name__, "message": str(error)},
                    }
                else:
                    end = {"status": "SUCCESS", "result": finished.json}
                line = _json(label | end)
                if shared and notices.is_terminal:
                    notices.out(line)
                else:
                    sys.stdout.write(line + "\n")
                if notices.is_terminal:
                    progress.update(bar, completed=done)
        sys.stdout.flush()
        say(f"{done - failed} succeeded, {failed} failed")
        return not failed

    def _count(self) -> int | None:
        if self._is_stdin or not self._text.seekable():
            return None
        total = sum(not line.isspace() for line in self._text)
        self._text.seek(0)
        return total

    def _jobs(self) -> Iterator[Item]:
        for number, line in enumerate(self._text, 1):
            if number == 1 and "\0" in line[:8]:
                raise BucketlineError("the job file looks like UTF-16; save it as UTF-8")
            if line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their BOMs
                job = _parse(line)
                own_id = {"id": job["id"]} if isinstance(job, dict) and "id" in job else {}
                self._labels.append({"line": number} | own_id)
                yield job


def _json(result: dict[str, Any]) -> str:
    try:
        return to_json(result, ensure_ascii=True).decode()
    except PydanticSerializationError:  # half of a surrogate pair, in an id
        return json.dumps(result, separators=(",", ":"))


def _parse(line: str) -> Item:
    try:
        line.encode()
        job: Item = json.loads(line)
    except UnicodeEncodeError:
        return InvalidJob("the line is not UTF-8; save the file as UTF-8")
    except json.JSONDecodeError as error:
        return InvalidJob(
            f"not JSON: {error.msg} at column {error.colno}; write one whole job a line"
        )
    except ValueError, RecursionError:
        return InvalidJob("the JSON is nested too deeply, or holds a huge number")
    return job
