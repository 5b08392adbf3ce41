"""One published file, from the cache or the network, checked."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import pooch

import cas_lstm_plugins
from cas_lstm_plugins.corpora.downloads.sources import Remote
from cas_lstm_plugins.errors import UserError

_RETRIES = 2


class _Progress:
    """As much of a progress bar as pooch asks for."""

    def __init__(self, name: str, announce: Callable[[str], None]) -> None:
        self._name, self._announce, self._done, self.total = name, announce, 0, 0

    def update(self, size: int) -> None:
        self._done += size
        whole = f" of {self.total / 1e6:,.0f}" if self.total else ""
        self._announce(f"Downloading {self._name}: {min(self._done, self.total or self._done) / 1e6:,.0f}{whole} MB")

    def reset(self) -> None:
        self._done = 0

    close = reset


def has_checksum(path: Path, checksum: str | None) -> bool:
    algorithm, _, expected = (checksum or "").partition(":")
    return not checksum or pooch.file_hash(str(path), algorithm) == expected


def fetch(remote: Remote, announce: Callable[[str], None]) -> Path:
    # By address: corpora share archives, and different archives share names.
    cache = Path(os.environ.get("CAS_CACHE") or pooch.os_cache("cas-lstm-plugins"))
    folder = cache / hashlib.sha256(remote.url.encode()).hexdigest()[:16]
    agent = {"User-Agent": f"cas-lstm-plugins/{cas_lstm_plugins.__version__}"}  # one host refuses Python's own

    def download(*arguments: object) -> None:
        progress = _Progress(remote.name, announce)
        pooch.HTTPDownloader(progressbar=progress, chunk_size=1 << 20, headers=agent)(*arguments)

    pooch.get_logger().setLevel("ERROR")
    where = {"registry": {remote.name: remote.checksum}, "urls": {remote.name: remote.url}}
    store = pooch.create(folder, "", **where, retry_if_failed=_RETRIES)
    try:
        return Path(store.fetch(remote.name, downloader=download))
    except (OSError, ValueError) as error:
        if type(error).__module__ == "builtins" and isinstance(error, OSError):
            raise  # the disk's, not the network's
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"the server answered {status}" if status else f"the connection failed with {type(error).__name__}"
        cause = "it arrived with the wrong checksum" if "hash of downloaded" in str(error) else cause
        raise UserError(
            f"Could not download {remote.url} ({cause}). Try again, or fetch the files another way and pass "
            "their folder as --mirror."
        ) from None
