"""Settings that a checkpoint may save, and the refusal of values that are not implemented."""

from collections.abc import Mapping
from typing import Any

from bucketline.errors import ModelUnavailable, quoted

type Config = Mapping[str, Any]
# For each setting: the value that its library assumes when it is absent, and those implemented.
type Rules = Mapping[str, tuple[Any, list[Any]]]


def require(config: Config, rules: Rules, file: str = "config.json") -> None:
    for name, (default, implemented) in rules.items():
        if (value := config.get(name, default)) not in implemented:
            raise refusal(name, value, file, f"only {' or '.join(map(repr, implemented))}")


def refusal(name: str, value: object, file: str, remedy: str | None = None) -> ModelUnavailable:
    return ModelUnavailable(
        f"{name} = {quoted(value, 100)} in {file} is not implemented"
        + (f"; {remedy}" if remedy else "")
    )
