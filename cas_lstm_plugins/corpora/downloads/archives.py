"""Taking named members out of an archive. Their paths are only looked up, so none can write outside its target."""

import gzip
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from cas_lstm_plugins.errors import UserError


def _members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The regular files; links and devices are left out."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                with zipped.open(entry) as member:
                    yield entry.filename, member
        return
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for info in tar:
            if info.isfile() and (file := tar.extractfile(info)):
                yield info.name.removeprefix("./"), file
        while stream.read(1 << 20):  # gzip's check comes at the very end
            pass


def extract(archive: Path, targets: Mapping[str, Path], remedy: str) -> None:
    """Write each member that `targets` names to the path that it gives."""
    missing = set(targets)
    try:
        for name, member in _members(archive):
            if name in missing:
                missing.remove(name)
                with targets[name].open("wb") as file:
                    shutil.copyfileobj(member, file)
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile):
        raise UserError(f"{archive} is damaged or cut short. {remedy}") from None
    if missing:
        raise UserError(f"{archive} has no file {min(missing)}. {remedy}")
