"""A checkpoint's JSON. Every refusal names the file and the key."""

import json
from pathlib import Path
from typing import Any


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: expected this file, but there is none")
    try:
        content = json.loads(path.read_bytes())  # From bytes it allows a byte-order mark.
    except ValueError as error:
        raise ValueError(f"{path}: expected JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(content).__name__}")
    return content


class Settings:
    """One object in a JSON file. A key that is null counts as left out."""

    def __init__(self, path: Path, place: str, content: object) -> None:
        self.path, self._prefix = path, place and f"{place}."
        if not isinstance(content, dict):
            raise ValueError(f"{path}: {place}: expected an object, got {content!r}")
        self.content: dict[str, Any] = content

    def refusal(self, key: str, expected: str) -> ValueError:
        got = self.content.get(key)
        return ValueError(f"{self.path}: {self._prefix}{key}: expected {expected}, got {got!r}")

    def has(self, key: str) -> bool:
        return self.content.get(key) is not None

    def first_of(self, *keys: str) -> str:
        """Writers have renamed some keys."""
        return next(filter(self.has, keys), keys[0])

    def section(self, key: str) -> "Settings":
        return Settings(self.path, self._prefix + key, self.content.get(key))

    def sections(self, key: str) -> list["Settings"]:
        """The objects within an object, which may be left out."""
        if not self.has(key):
            return []
        outer = self.section(key)
        return [outer.section(name) for name in outer.content if outer.content[name]]

    def choice(self, key: str, *choices: object, default: object = None) -> Any:
        """Words are taken in either case, and are given back in lower case."""
        value = self.content[key] if self.has(key) else default
        value = value.lower() if isinstance(value, str) else value
        if value not in choices:
            raise self.refusal(key, " or ".join(repr(each) for each in choices if each is not None))
        return value

    def group_size(self, key: str, default: int | None = None) -> int | None:
        """`None` stands for all of K."""
        size = self.content[key] if self.has(key) else default
        if size in (None, -1):
            return None
        if type(size) is not int or size < 1:
            raise self.refusal(key, "a positive size or -1")
        return size

    def block(self, key: str) -> tuple[int, int]:
        block = self.content.get(key)
        if isinstance(block, str) and all(each.isdecimal() for each in block.split("x")):
            block = [int(each) for each in block.split("x")]
        match block:
            case [int(rows), int(cols)] if min(rows, cols) > 0:
                return rows, cols
        raise self.refusal(key, "two positive sizes")
