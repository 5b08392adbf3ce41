"""Files and folders that appear whole or not at all, and folders that must not lead outside themselves."""

import contextlib
import glob
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import filelock

from cas_lstm_plugins.errors import UserError

_LONGEST_NAME = 100  # characters; file systems allow little more
_INSIDE = "contents"  # names the hidden folder that fills an existing one
_LOCK = "lock"
_PLAIN_NAME = re.compile(r"\w[\w.+-]*")
_OPEN_STREAM = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")


def _beside(path: Path) -> Path:
    """A hidden name to write under."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name[:_LONGEST_NAME]}.{uuid.uuid4().hex[:8]}.partial")


def _abandoned(path: Path) -> list[Path]:
    """The hidden folders that killed processes left while they were writing `path`. A live one holds its lock."""
    found = []
    for partial in path.parent.glob(f".{glob.escape(path.name[:_LONGEST_NAME])}.{'?' * 8}.partial"):
        with contextlib.suppress(OSError):  # filelock's Timeout is one
            if partial.is_dir():
                with filelock.FileLock(partial / _LOCK, timeout=0):
                    found.append(partial)
    return found


def is_vacant(folder: Path) -> bool:
    """Whether `atomic_dir` can write there."""
    if not folder.is_dir():
        return not folder.exists()
    leftovers = _abandoned(folder / _INSIDE)
    return all(entry in leftovers for entry in folder.iterdir())


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file that takes the place of `path` if the block succeeds."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    if path.exists() and (not path.is_file() or _OPEN_STREAM.fullmatch(str(path))):
        with path.open("a", encoding="utf-8", newline="\n") as file:  # a pipe or a device cannot be replaced
            yield file
        return
    path = path.resolve()
    partial = _beside(path)
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_dir(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` if the block succeeds. Never replaces anything."""
    if not is_vacant(path):
        holds = f" and holds {min(path.iterdir()).name}" if path.is_dir() else ""
        raise UserError(f"{path} already exists{holds}. Choose another --out, or remove it first.")
    path = path.resolve()
    for leftover in (*_abandoned(path), *_abandoned(path / _INSIDE)):
        shutil.rmtree(leftover, ignore_errors=True)
    # An existing folder may be a mount point or someone's working directory, so it stays, and is filled from inside.
    existed = path.exists()
    partial = _beside(path / _INSIDE if existed else path)
    contents = partial / ".contents"
    contents.mkdir(parents=True)
    try:
        with filelock.FileLock(partial / _LOCK):
            yield contents
            if existed:  # the manifest is what makes it ours, and comes last
                for entry in sorted(contents.iterdir(), key=lambda entry: entry.suffix == ".json"):
                    entry.rename(path / entry.name)
            elif is_vacant(path):
                contents.rename(path)
            else:
                raise UserError(f"Something else wrote {path} in the meantime. Choose another --out.")
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def check_contained(folder: Path, names: Iterable[object], subfolders: Iterable[str]) -> None:
    """Refuse a stored folder that could make us read or write anything but its own files.

    Args:
        folder: One that may have come from someone else.
        names: What its manifest holds that becomes part of a path or of a flag's value, such as a language.
        subfolders: Those that we look into. Any others are the user's own business.
    """
    for name in names:
        if not isinstance(name, str) or not all(map(_PLAIN_NAME.fullmatch, name.split("/"))):
            raise UserError(
                f"The manifest of {folder} has {name!r:.200} where a plain name belongs, so it is refused. "
                "Get an unchanged copy of the folder."
            )
    entries = [path for path in folder.iterdir() if not path.is_dir()]
    for name in subfolders:
        entries += [folder / name, *(folder / name).glob("*")]
    home = os.path.realpath(folder)
    for path in entries:
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(home):
            raise UserError(
                f"{path} is a link that leads out of {folder}, and only a folder's own files are used. "
                "If you trust it, put a copy in its place, as `cp -rL` does."
            )
        if path.is_fifo() or path.is_char_device() or path.is_block_device():
            raise UserError(f"{path} is a pipe or a device, not a file. Remove it.")


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
