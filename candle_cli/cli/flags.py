"""Flags that follow from a settings class, so that each setting is declared once."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from itertools import product
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import BadParameter, Option

from candle_cli.errors import CandleError
from candle_cli.runtime.settings import Settings


def with_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Replace each parameter of a settings class by one flag for each of its fields.

    For a list of settings, each flag may be repeated, and the command gets every combination.
    A field of the type `tuple[str, ...]` is a flag that may be repeated.
    """
    parameters: list[inspect.Parameter] = []
    expanded: dict[str, tuple[type[Settings], bool]] = {}
    for parameter in inspect.signature(command).parameters.values():
        repeats = get_origin(parameter.annotation) is list
        kind = get_args(parameter.annotation)[0] if repeats else parameter.annotation
        if isinstance(kind, type) and issubclass(kind, Settings):
            expanded[parameter.name] = kind, repeats
            parameters += (_flag(*field, repeats) for field in kind.model_fields.items())
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    def run(**values: Any) -> Any:
        for name, (kind, repeats) in expanded.items():
            popped = ((key, values.pop(key)) for key in kind.model_fields)
            given = {key: value for key, value in popped if value not in (None, [])}
            values[name] = _combinations(kind, given) if repeats else _parse(kind, given)
        return command(**values)

    return set_parameters(run, parameters, like=command)


def set_parameters(run: Any, parameters: list[inspect.Parameter], like: Any) -> Callable[..., Any]:
    """Show `run` to Typer with these parameters, and with the name and the help of `like`."""
    update_wrapper(run, like)
    run.__signature__ = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _combinations(kind: type[Settings], given: dict[str, Any]) -> list[Settings]:
    choices = (value if isinstance(value, list) else [value] for value in given.values())
    documents = (dict(zip(given, each, strict=True)) for each in product(*choices))
    return list(dict.fromkeys(_parse(kind, each) for each in documents))


def _flag(key: str, field: FieldInfo, repeats: bool) -> inspect.Parameter:
    declared: Any = field.json_schema_extra or {}
    is_union = get_origin(field.annotation) in (Union, UnionType)
    kinds = set(get_args(field.annotation)) - {NoneType} if is_union else {field.annotation}
    kind: Any = kinds.pop() if len(kinds) == 1 else str
    metavar = declared.get("metavar") or {int: "N", Path: "PATH"}.get(kind)
    if get_origin(kind) is Literal:  # The class checks the choice, and suggests the right ones.
        kind, metavar = type(get_args(kind)[0]), "|".join(map(str, get_args(kind)))
    if get_origin(kind) is tuple:
        kind, repeats = str, True
    repeats = repeats and kind is not bool
    name = declared.get("name") or f"--{key.replace('_', '-')}"
    option = Option(
        f"{name}/--no-{name[2:]}" if field.default is True else name,
        metavar=metavar,
        envvar=declared.get("envvar"),
        help=f"{field.description} May be repeated." if repeats else field.description,
    )
    annotation: Any = Annotated[list[kind] | None if repeats else kind | None, option]
    default = None if repeats else field.default
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _parse(kind: type[Settings], values: dict[str, Any]) -> Settings:
    try:
        return kind.parse(values, "")
    except CandleError as error:
        key, _, problem = (message := str(error).removeprefix(": ")).partition(": ")
        if key in kind.model_fields:
            raise BadParameter(problem, param_hint=f"--{key.replace('_', '-')}") from error
        raise BadParameter(message) from error
