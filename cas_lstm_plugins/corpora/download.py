"""Getting a corpus as plain text files."""

import gzip
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import pooch

from cas_lstm_plugins.corpora.catalogue import CORPORA, Remote
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.files import sha256, whole_folder


def _from_mirror(corpus: str, name: str, remote: Remote, mirror: Path) -> Path:
    for path in (mirror / corpus / name, mirror / name):
        if path.is_file():
            if sha256(path) != remote.sha256:
                raise UserError(f"{path} has the wrong checksum. Replace it with {remote.url}.")
            return path
    raise UserError(f"{name} is in neither {mirror / corpus} nor {mirror}. Put {remote.url} there.")


def _from_network(corpus: str, name: str, remote: Remote) -> Path:
    cache = Path(os.environ.get("CAS_CACHE") or pooch.os_cache("cas-lstm-plugins")) / corpus
    pooch.get_logger().setLevel("ERROR")
    store = pooch.create(cache, "", registry={name: remote.sha256}, urls={name: remote.url}, retry_if_failed=2)
    try:
        return Path(store.fetch(name))
    except (OSError, ValueError) as error:
        cause = "it arrived with the wrong checksum" if "hash of downloaded" in str(error) else type(error).__name__
        raise UserError(
            f"Could not download {remote.url} ({cause}). Try again, or fetch the files another way and pass "
            "their folder as --mirror."
        ) from None


def download(
    name: str, out: Path, mirror: Path | None = None, announce: Callable[[str], None] = lambda stage: None
) -> str:
    """Make the folder `out` with the corpus's {train,valid,test}.LANGUAGE. Returns its credit."""
    if name not in CORPORA:
        raise unknown_choice("corpus", name, CORPORA)
    corpus = CORPORA[name]
    with whole_folder(out) as folder:
        if corpus.generate:
            corpus.generate(folder)
        for target, remote in corpus.files.items():
            original = remote.url.rpartition("/")[2]
            announce(f"Getting {original}")
            path = _from_mirror(name, original, remote, mirror) if mirror else _from_network(name, original, remote)
            with gzip.open(path) as packed, (folder / target).open("wb") as plain:
                shutil.copyfileobj(packed, plain)
    return corpus.credit
