"""Dataclasses to and from JSON values, checked against their type annotations.

Manifests are read under stock fairseq too, where only its dependencies can be counted on, so this uses no library.
"""

import dataclasses
import json
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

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
