"""Output for people. Whatever came from a job or from Redis is shown as plain text."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

notices = Console(stderr=True, markup=False, emoji=False, highlight=False)


def plain(value: object) -> str:
    """With control characters, which a terminal would obey, spelt out."""
    text = "" if value is None else str(value)
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str) -> None:
    notices.print(plain(text), soft_wrap=True)


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 10_000
    console.print(table)
    console.print()
