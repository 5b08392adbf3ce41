import functools
import gzip
import hashlib
import http.server
import threading

import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.corpora import download as module
from cas_lstm_plugins.corpora.catalogue import Corpus, Remote
from cas_lstm_plugins.corpora.download import download

PACKED = gzip.compress(b"Hallo\n")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The one file of a corpus called "demo", which a loopback server offers."""
    (tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        remote = Remote(f"http://127.0.0.1:{server.server_port}/val.de.gz", hashlib.sha256(PACKED).hexdigest())
        monkeypatch.setattr(module, "CORPORA", {"demo": Corpus("Nobody's", {"valid.de": remote})})
        monkeypatch.setenv("CAS_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "site" / "val.de.gz"
        server.shutdown()


def test_downloads_once_and_then_uses_the_cache(served, tmp_path):
    served.write_bytes(PACKED)
    download("demo", tmp_path / "a")
    served.unlink()
    download("demo", tmp_path / "b")
    assert (tmp_path / "a/valid.de").read_text() == (tmp_path / "b/valid.de").read_text() == "Hallo\n"


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("damaged", [False, True])
def test_a_missing_or_damaged_file_leaves_nothing(served, tmp_path, mirrored, damaged):
    if damaged:
        served.write_bytes(PACKED[:-1])
    with pytest.raises(UserError, match="wrong checksum" if damaged else r"val\.de\.gz"):
        download("demo", tmp_path / "out", served.parent if mirrored else None)
    assert not list(tmp_path.glob("*out*"))


def test_multi30k_from_a_mirror(shared, tmp_path):
    download("multi30k", tmp_path / "out", shared / "data")
    counts = {path.name: path.read_bytes().count(b"\n") for path in (tmp_path / "out").glob("*.en")}
    assert counts == {"train.en": 29000, "valid.en": 1014, "test.en": 1000}


def test_generated_splits_share_no_sentence(tmp_path):
    download("verb-final", tmp_path / "out")
    for language in ("de", "en"):
        lines = [line for path in (tmp_path / "out").glob(f"*.{language}") for line in path.read_bytes().splitlines()]
        assert len(set(lines)) == len(lines) == 12800
