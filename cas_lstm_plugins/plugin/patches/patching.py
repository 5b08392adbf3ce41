"""Replacing parts of another library, with a clear error if the installed release lacks one."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cas_lstm_plugins.errors import UserError

_SUPPORTED = {
    "fairseq": "ve-fairseq 0.12.3 or fairseq-fixed 0.12.3.1",
    "torch": "a release of torch that it lists as a dependency",
}


def _lacking(dotted_name: str) -> UserError:
    library = dotted_name.partition(".")[0].removesuffix("_cli")
    return UserError(
        f"The installed {library} has no {dotted_name}, which cas-lstm-plugins patches. It needs "
        f"{_SUPPORTED.get(library, 'another release')}. Uninstall this {library}, then install cas-lstm-plugins again."
    )


def require(owner: Any, name: str) -> Any:
    """Return the attribute `name` of a module or a class.

    Raises:
        UserError: There is no such attribute. The message names it, and the releases that have it.
    """
    if not hasattr(owner, name):
        prefix = f"{owner.__module__}." if isinstance(owner, type) else ""
        raise _lacking(f"{prefix}{owner.__name__}.{name}")
    return getattr(owner, name)


def replace(owner: Any, name: str, replacement: Any) -> None:
    """Set an attribute that must exist already. A plain assignment would succeed and patch nothing."""
    require(owner, name)
    setattr(owner, name, replacement)


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Like `replace`, but only for the length of the block."""
    original = require(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def explaining_missing_imports() -> Iterator[None]:
    """Give the same error as `require` when the block imports a part of fairseq that does not exist."""
    try:
        yield
    except ImportError as error:
        if not (error.name or "").startswith("fairseq"):
            raise
        raise _lacking(f"{error.name} of the expected form ({error})") from error
