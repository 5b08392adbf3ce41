"""Getting a corpus as plain text files, from the network or a mirror."""

import gzip
import hashlib
import itertools
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import pooch

import cas_lstm_plugins
from cas_lstm_plugins.corpora.downloads import stand_ins
from cas_lstm_plugins.corpora.downloads.catalogue import CORPORA, Corpus, File, Part, Remote
from cas_lstm_plugins.corpora.downloads.record import write_record
from cas_lstm_plugins.environment import cache_folder
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.text.files.reading import read_chunks
from cas_lstm_plugins.text.files.segments import TextLayout, read_segments

_Announce = Callable[[str], None]
_RETRIES = 2
_STAND_IN_LINES = 1000
_FEWEST_STAND_IN_LINES = 100  # before --head cuts them: a conversion may need enough to hold some out
_COMPRESSED = ("", ".gz", ".xz", ".bz2")


class _Progress:
    """As much of a progress bar as pooch asks for."""

    def __init__(self, name: str, announce: _Announce) -> None:
        self._name = name
        self._announce = announce
        self._done = 0
        self.total = 0  # bytes; pooch sets it if the server gives a size

    def update(self, size: int) -> None:
        self._done += size
        if self.total:
            amount = f"{min(self._done, self.total) / 1e6:,.0f} of {self.total / 1e6:,.0f}"
        else:
            amount = f"{self._done / 1e6:,.0f}"
        self._announce(f"Downloading {self._name}: {amount} MB")

    def reset(self) -> None:
        self._done = 0

    close = reset


def _has_checksum(path: Path, checksum: str | None) -> bool:
    """Whether a file matches a checksum such as "sha256:...". With none to match, any file does."""
    if not checksum:
        return True
    algorithm, _, expected = checksum.partition(":")
    return pooch.file_hash(str(path), algorithm) == expected


def _cause_of(error: Exception) -> str:
    if "hash of downloaded" in str(error):  # pooch raises a plain ValueError
        return "it arrived with the wrong checksum"
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"the server answered {status}"
    return f"the connection failed with {type(error).__name__}"


def fetch(remote: Remote, announce: _Announce) -> Path:
    """The path of a published file in the cache, after downloading it if need be. `announce` is told the progress."""
    # By address: corpora share archives, and different archives share names.
    folder = cache_folder() / hashlib.sha256(remote.url.encode()).hexdigest()[:16]
    agent = {"User-Agent": f"cas-lstm-plugins/{cas_lstm_plugins.__version__}"}  # one host refuses Python's own

    def download(*arguments: object) -> None:
        progress = _Progress(remote.name, announce)
        pooch.HTTPDownloader(progressbar=progress, chunk_size=1 << 20, headers=agent)(*arguments)

    pooch.get_logger().setLevel("ERROR")
    store = pooch.create(
        path=folder,
        base_url="",
        registry={remote.name: remote.checksum},
        urls={remote.name: remote.url},
        retry_if_failed=_RETRIES,
    )
    try:
        return Path(store.fetch(remote.name, downloader=download))
    except (OSError, ValueError) as error:
        if type(error).__module__ == "builtins" and isinstance(error, OSError):
            raise  # the disk's, not the network's
        raise UserError(
            f"Could not download {remote.url} ({_cause_of(error)}). Try again, or fetch the files another way and "
            "pass their folder as --mirror."
        ) from None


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


def _extract(archive: Path, targets: Mapping[str, Path], remedy: str) -> None:
    """Write each member that `targets` names to the path that it gives, and never to one the archive chooses."""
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


class _Mirror:
    """A folder that has a corpus's files, loose or in a folder named for the corpus."""

    def __init__(self, folder: Path, corpus: str) -> None:
        self._folders = (folder / corpus, folder)

    def find(self, names: Sequence[str], endings: Sequence[str] = _COMPRESSED) -> Path | None:
        paths = (folder / f"{name}{ending}" for name in names for folder in self._folders for ending in endings)
        return next((path for path in paths if path.is_file()), None)

    def has_originals(self, file: File) -> bool:
        return bool(file.parts) and all(self.find([part.remote.name], [""]) for part in file.parts)

    def original(self, remote: Remote) -> Path:
        path = self.find([remote.name], [""])
        assert path
        if not _has_checksum(path, remote.checksum):
            raise UserError(f"{path} has the wrong checksum. Replace it with {remote.url}.")
        return path


def _unpacked(parts: set[Part], mirror: _Mirror | None, scratch: Path, announce: _Announce) -> dict[Part, Path]:
    """Each archive is checked and read once, however many members it gives."""
    found: dict[Part, Path] = {}
    for remote in sorted({part.remote for part in parts}, key=lambda remote: remote.url):
        announce(f"Checking {remote.name}")
        original = mirror.original(remote) if mirror else fetch(remote, announce)
        members = {
            part.member: scratch / Path(part.member).name for part in parts if part.member and part.remote == remote
        }
        if members:
            announce(f"Unpacking {remote.name}")
            try:
                _extract(original, members, f"Replace it with {remote.url}." if mirror else "Run this again.")
            except UserError:
                if not mirror:
                    original.unlink()  # with no checksum, the cache would offer it for ever
                raise
            found |= {Part(remote, member): path for member, path in members.items()}
        else:
            found[Part(remote)] = original
    return found


def _bytes(path: Path, keep_entities: bool) -> Iterator[bytes]:
    """Markup is taken out here, since several such files could not be put end to end."""
    if {".sgm", ".xml"} & set(path.suffixes):
        segments = read_segments(path, layout=TextLayout(keep_entities=keep_entities))
        return (f"{segment}\n".encode() for segment in segments)
    return read_chunks(path)


def _join(sources: Sequence[Path], target: Path, keep_entities: bool) -> int:
    """Write `sources` end to end, each starting on a new line. Returns the number of lines."""
    lines = 0
    line_is_open = False
    with target.open("wb") as file:
        for source in sources:
            separator = b"\n" if line_is_open else b""
            for chunk in filter(None, itertools.chain([separator], _bytes(source, keep_entities))):
                file.write(chunk)
                lines += chunk.count(b"\n")
                line_is_open = not chunk.endswith(b"\n")
    return lines + 1 if line_is_open else lines


def _keep_stretch(path: Path, percent: tuple[int, int]) -> None:
    if percent != (0, 100):
        start, end = (path.stat().st_size * share // 100 for share in percent)
        path.write_bytes(path.read_bytes()[start:end])


def _keep_head(path: Path, lines: int) -> bool:
    """Returns whether anything was cut off."""
    with path.open("rb") as file:
        size = sum(map(len, itertools.islice(file, lines)))
    cut = size < path.stat().st_size
    os.truncate(path, size)
    return cut


def _find_copies(files: Mapping[str, File], mirror: _Mirror | None) -> dict[str, Path]:
    """The mirror's copy of each file whose originals cannot be had. Raises FileNotFoundError if it has none."""
    copies = {}
    for name, file in files.items():
        has_originals = mirror.has_originals(file) if mirror else bool(file.parts)
        if has_originals:
            continue
        copy = mirror.find([*file.copies, *file.samples]) if mirror else None
        if not copy:
            raise FileNotFoundError(" and ".join(dict.fromkeys(part.remote.url for part in file.parts)))
        copies[name] = copy
    return copies


def _write_files(files: Mapping[str, File], folder: Path, mirror: _Mirror | None, announce: _Announce) -> list[str]:
    """Returns why they are partial, if they are. Raises FileNotFoundError, before it writes, if one cannot be had."""
    copies = _find_copies(files, mirror)
    samples = defaultdict(list)
    reasons = []
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        parts = {part for name in files.keys() - copies.keys() for part in files[name].parts}
        unpacked = _unpacked(parts, mirror, Path(scratch), announce)
        for name, file in files.items():
            announce(f"Writing {name}")
            sources = [copies[name]] if name in copies else [unpacked[part] for part in file.parts]
            lines = _join(sources, folder / name, file.keep_entities)
            if mirror and name in copies:
                if not mirror.find(file.copies):
                    samples[file.sample_kind].append(name)
                elif file.lines not in (None, lines):
                    reasons.append(f"{name} has {lines:,} lines, and the original {file.lines:,}")
                elif not _has_checksum(folder / name, file.checksum):
                    reasons.append(f"{name} differs from the original")
            _keep_stretch(folder / name, file.percent)
    return [f"only {kind} for {', '.join(names)}" for kind, names in samples.items()] + reasons


def _write(name: str, corpus: Corpus, folder: Path, mirror: Path | None, announce: _Announce) -> list[str]:
    if corpus.build:
        return corpus.build(folder, mirror)
    return _write_files(corpus.files, folder, _Mirror(mirror, name) if mirror else None, announce)


def download(
    name: str,
    out: Path,
    mirror: Path | None = None,
    announce: _Announce = lambda stage: None,
    *,
    head: int | None = None,
    stand_in: bool = False,
    whole: bool = False,
) -> tuple[str, list[str]]:
    """Make the folder `out` with a corpus's files. Returns its credit, and why it is partial if it is.

    Args:
        name: A key of `CORPORA`.
        out: The new folder.
        mirror: A folder to take the files from, in place of the network.
        announce: Is told each stage.
        head: Keep only this many lines of each file.
        stand_in: Make up what no mirror has.
        whole: Refuse anything less than the whole corpus.
    """
    if name not in CORPORA:
        raise unknown_choice("corpus", name, CORPORA)
    if mirror and not mirror.is_dir():
        raise UserError(f"--mirror {mirror} is not a folder. Name the folder that holds the files.")
    if whole and (head or stand_in):
        raise UserError("--whole refuses what --head and --stand-in give. Leave out one or the other.")
    corpus = CORPORA[name]
    credit = corpus.credit
    with atomic_dir(out) as folder:
        try:
            if stand_in and corpus.files and not mirror:
                raise FileNotFoundError
            partial = _write(name, corpus, folder, mirror, announce)
        except FileNotFoundError as missing:
            if missing.filename:
                raise
            if not stand_in:
                absent = f"is in neither {(mirror or out) / name} nor {mirror}. Put {missing} there"
                raise UserError(f"{name} {corpus.instructions or absent}.") from None
            credit = "Generated here"
            partial = ["a generated stand-in"]
            lines = max(head or _STAND_IN_LINES, _FEWEST_STAND_IN_LINES)
            for file in corpus.files:
                stand_ins.write(folder / file, corpus.stand_in, lines)
        if corpus.convert:
            corpus.convert(folder)
        line_files = [path for path in folder.iterdir() if path.suffix != ".json"]  # a JSON file is one value
        shortened = [path for path in line_files if head and _keep_head(path, head)]
        if shortened:
            partial.append(f"at most {head:,} lines of each file")
        if whole and partial:
            remedy = f"It {corpus.instructions}" if corpus.instructions else "Add the originals, or leave out --mirror"
            raise UserError(f"{mirror} does not have the whole of {name}: {'; '.join(partial)}. {remedy}.")
        write_record(folder, name, credit, partial)
    return credit, partial
