"""Dataclasses to and from JSON values, and from a caller's keywords, checked against their type annotations.

Manifests are read under stock fairseq too, where only its dependencies can be counted on, so this uses no library.
"""

import dataclasses
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from cas_lstm_plugins.errors import UserError, unknown_choice

_Record = TypeVar("_Record")


def optional() -> Any:
    """A field that is None by default, and is then left out of the JSON."""
    return dataclasses.field(default=None, metadata={"optional": True})


def to_json(value: Any) -> Any:
    """A dataclass as a dict, and likewise all that it holds. JSON has no NaN or infinity, so those become None."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if dataclasses.is_dataclass(value):
        return {
            field.name: to_json(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if getattr(value, field.name) is not None or not field.metadata.get("optional")
        }
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value


def json_text(value: Any, indent: int | None = None) -> str:
    """`to_json(value)` as text that any parser reads."""
    return json.dumps(to_json(value), indent=indent, ensure_ascii=False, allow_nan=False)


def from_json(record_type: type[_Record], value: Any) -> _Record:
    """The inverse of `to_json`. Unknown keys are ignored, and a missing or mistyped one raises TypeError."""
    if not isinstance(value, dict):
        raise TypeError(f"{value!r:.40} is not a {record_type.__name__}")
    hints = typing.get_type_hints(record_type)
    names = [field.name for field in dataclasses.fields(record_type)]  # type: ignore[arg-type]
    return record_type(**{name: _converted(value[name], hints[name]) for name in names if name in value})


def has_type(value: object, annotation: object) -> bool:
    """Whether `from_json` would take this value for a field with that annotation."""
    try:
        _converted(value, annotation)
    except TypeError:
        return False
    return not (annotation is float and value is None)


def _converted(value: Any, annotation: Any) -> Any:
    container = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation is Any:
        return value
    if annotation is float and value is None:
        return math.nan
    if container in (types.UnionType, typing.Union):  # always of the form `X | None`
        return None if value is None else _converted(value, arguments[0])
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return from_json(annotation, value)
    accepted: Any = (int, float) if annotation is float else container or annotation
    if not isinstance(value, accepted):
        raise TypeError(f"{value!r:.40} is not of the type {annotation}")
    if container is list:
        return [_converted(item, arguments[0]) for item in value]
    if container is dict:
        return {key: _converted(item, arguments[1]) for key, item in value.items()}
    return value


def as_path(given: object, name: str) -> Path:
    """The path that a caller gave as the keyword `name`."""
    if not isinstance(given, str | os.PathLike):
        raise UserError(f"{name} is {given!r:.60}, and must be a path.")
    if isinstance(given, Path):
        return given
    return Path(os.path.expanduser(given))  # noqa: PTH111 (Path's own raises for a name such as ~draft.txt)


def _option(name: str, value: object, annotation: Any) -> object:
    """`value` in the field's own type. A number may stand for a string, as for a column, and one string for a list."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kind = typing.get_args(annotation)[0] if is_union else annotation
    container, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_union and value is None:
        return None
    if is_union and len(set(typing.get_args(annotation)) - {type(None)}) > 1:  # such as text, which its reader checks
        return value
    if kind is Path:
        return as_path(value, name)
    if container in (Sequence, list, tuple):
        items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if container is tuple and len(items) != len(arguments):
            raise UserError(f"{name} is {value!r:.60}, and must be {len(arguments)} values.")
        return (list if container is list else tuple)(_option(name, item, arguments[0]) for item in items)
    accepted: dict[type, Any] = {bool: bool, int: numbers.Integral, float: numbers.Real, str: str | numbers.Integral}
    if kind not in accepted:
        return value
    if not isinstance(value, accepted[kind]) or (isinstance(value, bool) and kind is not bool):
        raise UserError(f"{name} is {value!r:.60}, and must be of the type {kind.__name__}.")
    return kind(value)


def checked_options(options_type: type[_Record], keywords: Mapping[str, object]) -> _Record:
    """A dataclass of options from a caller's keywords. A misspelt one, or a value of the wrong type, is a UserError."""
    hints = typing.get_type_hints(options_type)
    for name in keywords:
        if name not in hints:
            raise unknown_choice("keyword", name, hints)
    return options_type(**{name: _option(name, value, hints[name]) for name, value in keywords.items()})
