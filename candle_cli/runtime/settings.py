"""Base classes for validated settings, and for the JSON files that store them."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from candle_cli.errors import CandleError, name_some
from candle_cli.storage.files import to_json, write_text

K = TypeVar("K")


class Settings(BaseModel):
    """Immutable settings. Unknown keys are refused, so that a typo cannot go unnoticed."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, document: Any, source: object) -> Self:
        """Validate a document; an error names `source` and the keys at fault."""
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            # Pydantic also calls a list too short when it has refused the items in it.
            found = error.errors()
            found = [each for each in found if each["type"] != "too_short" or not each["input"]]
            problems = (cls._describe(problem, document) for problem in found or error.errors())
            raise CandleError(f"{source}: {name_some(problems, 3)}") from error

    @classmethod
    def _describe(cls, problem: Any, document: Any) -> str:
        key = ".".join(_as_typed(problem["loc"], document))
        if problem["type"] != "extra_forbidden":
            message = problem["msg"].removeprefix("Value error, ")
            return f"{key}: {message}" if key else message
        schema, typed = cls.model_json_schema(), str(problem["loc"][-1])
        tables = (schema, *schema.get("$defs", {}).values())  # With those of the nested classes.
        known = {name for table in tables for name in table.get("properties", ())}
        close = difflib.get_close_matches(typed, known - {typed}, 1)
        return f"unknown key {key}" + (f" (did you mean {close[0]}?)" if close else "")

    def document(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def flag(
    default: Any,
    help: str,  # noqa: A002
    *,
    metavar: str | None = None,
    name: str | None = None,
    envvar: str | None = None,
    **limits: Any,
) -> Any:
    """Declare a field that is also a flag. `cli.flags.with_flags` and `as_flags` do the rest.

    `name` is the flag, if it is not the field's name. `limits` are pydantic's, such as `ge=1`.
    """
    option: dict[str, Any] = {"metavar": metavar, "name": name, "envvar": envvar}
    return Field(default, description=help, json_schema_extra=option, **limits)


def unset_by(word: object) -> BeforeValidator:
    """A validator that reads `word` as None, for optional settings. TOML has no null."""
    return BeforeValidator(lambda value: None if repr(value) == repr(word) else value)


def differences(documents: Mapping[K, Any], key: str = "") -> dict[str, dict[K, Any]]:
    """Compare nested dicts, and return each dotted key that differs, with its value in each.

    >>> differences({"old": {"a": {"b": 1, "c": 2}}, "new": {"a": {"b": 3, "c": 2}}})
    {'a.b': {'old': 1, 'new': 3}}

    A missing key has the value None. Lists of dicts are compared by position, if equally long.
    """
    values = list(documents.values())
    if all(value == values[0] for value in values):
        return {}
    if all(_is_list_of_dicts(value) and len(value) == len(values[0]) for value in values):
        return differences({who: dict(enumerate(v)) for who, v in documents.items()}, key)
    if not all(isinstance(value, Mapping) for value in values):
        return {key: dict(documents)}
    found: dict[str, dict[K, Any]] = {}
    for name in dict.fromkeys(name for value in values for name in value):
        below = {who: value.get(name) for who, value in documents.items()}
        found |= differences(below, f"{key}.{name}".lstrip("."))
    return found


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _as_typed(location: tuple[str | int, ...], document: Any) -> list[str]:
    """An error's location as the user wrote it, without the tags that pydantic adds for unions."""
    parts = []
    for place, part in enumerate(location, 1):
        if isinstance(document, dict) and part not in document and place < len(location):
            continue
        parts.append(str(part))
        document = document.get(part) if isinstance(document, dict) else None
    return parts


def check_format(found: object, known: int, source: object) -> None:
    """Refuse a file that a newer candle wrote."""
    if isinstance(found, int) and found > known:
        raise CandleError(
            f"{source} has format version {found}, and this candle reads up to {known}; "
            "upgrade candle"
        )


def read_text(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text:
        raise CandleError(f"{path} is not UTF-8 text; save it with the encoding UTF-8")
    return text


class Stored(Settings):
    """Settings that live in a JSON file, with a format version."""

    format_version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_json(read_text(path), path)

    @classmethod
    def from_json(cls, text: str, source: object) -> Self:
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            near = repr(text[error.pos :][:20]) if text[error.pos :] else "the end"
            raise CandleError(f"{source} is not valid JSON: {error}, at {near}") from error
        if isinstance(document, dict):
            known = cls.model_fields["format_version"].default
            check_format(document.get("format_version"), known, source)
        return cls.parse(document, source)

    def write(self, path: Path) -> None:
        write_text(path, to_json(self.document()) + "\n")
