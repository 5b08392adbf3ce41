import dataclasses
import gzip
import hashlib
import http.server
import io
import json
import tarfile
import threading
import zipfile

import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.corpora.downloads import download as module
from cas_lstm_plugins.corpora.downloads.catalogue import CORPORA, Remote
from cas_lstm_plugins.corpora.downloads.download import download
from cas_lstm_plugins.corpora.downloads.record import partial_reasons

PUBLISHED = [name for name, corpus in CORPORA.items() if corpus.files and not (corpus.instructions or corpus.convert)]


def contents(member):
    """Text that names its member, with no final line end."""
    text = f"one of {member}\ntwo & more"
    if member.endswith((".sgm", ".xml")):
        return "<srcset>\n" + "".join(f'<seg id="1">{line}</seg>\n' for line in text.split("\n")) + "</srcset>"
    return text


def packed(name, members):
    stream = io.BytesIO()
    entries = {"../outside": b"x"} | {member: contents(member).encode() for member in members if member}
    if name.endswith(".zip"):
        with zipfile.ZipFile(stream, "w") as archive:
            for member, data in entries.items():
                archive.writestr(member, data)
    elif name.endswith(".tgz"):
        with tarfile.open(fileobj=stream, mode="w:gz") as archive:
            for member, data in entries.items():
                info = tarfile.TarInfo(f"./{member}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    else:
        stream.write((gzip.compress if name.endswith(".gz") else bytes)(contents(name).encode()))
    return stream.getvalue()


class Site(http.server.HTTPServer):
    """Offers a corpus's archives on loopback, with their official members, and points the catalogue there."""

    def __init__(self, catalogue):
        self.catalogue, self.files, self.asked, self.cut_off = catalogue, {}, [], 0
        super().__init__(("127.0.0.1", 0), Handler)

    def offer(self, name):
        corpus, remotes = CORPORA[name], {}
        parts = [part for file in corpus.files.values() for part in file.parts]
        for remote in {part.remote for part in parts}:
            members = [part.member for part in parts if part.remote == remote]
            data = self.files[remote.name] = packed(remote.name, members)
            algorithm = (remote.checksum or "").partition(":")[0]
            checksum = f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}" if algorithm else None
            remotes[remote] = Remote(f"http://127.0.0.1:{self.server_port}/{remote.name}", checksum)
        files = {
            key: dataclasses.replace(file, parts=[dataclasses.replace(p, remote=remotes[p.remote]) for p in file.parts])
            for key, file in corpus.files.items()
        }
        self.catalogue[name] = dataclasses.replace(corpus, files=files)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if (data := self.server.files.get(self.path[1:])) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[:10] if len(self.server.asked) <= self.server.cut_off else data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "CORPORA", {})
    monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
    monkeypatch.setenv("CAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Site(module.CORPORA) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_corpus_comes_alike_from_the_network_the_cache_and_a_mirror(site, tmp_path, name):
    site.offer(name)
    stages = []
    assert download(name, tmp_path / "fetched", announce=stages.append, whole=True)[1] == []
    assert any(stage.startswith("Downloading") for stage in stages)
    (tmp_path / "mirror").mkdir()
    for file, data in site.files.items():
        (tmp_path / "mirror" / file).write_bytes(data)
    download(name, tmp_path / "cached")
    download(name, tmp_path / "mirrored", tmp_path / "mirror", whole=True)
    assert len(site.asked) == len(site.files) and not list(tmp_path.rglob("outside"))
    for target, file in CORPORA[name].files.items():
        lines = [line for part in file.parts for line in (f"one of {part.member or part.remote.name}", "two & more")]
        if name == "enwik8":  # its 24 bytes are cut at 90% and 95%
            lines = {"train.txt": ["one of enwik8", "two & m"], "valid.txt": ["o"], "test.txt": ["re"]}[target]
        for way in ("fetched", "cached", "mirrored"):
            assert (tmp_path / way / target).read_text().splitlines() == lines


def test_a_dropped_connection_is_tried_again(site, tmp_path):
    site.offer("sst")
    site.cut_off = 2
    download("sst", tmp_path / "out")
    assert len(site.asked) == 3 and (tmp_path / "out/test.txt").read_text() == contents("trees/test.txt")


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("sst", lambda data: None, r"answered 404|is in neither .*PTB\.zip"),
        ("sst", lambda data: data[:-9], "wrong checksum"),
        ("iwslt14", lambda data: data[:-9], "damaged or cut short"),  # it has no checksum
        ("iwslt14", lambda data: data[:-6] + b"??" + data[-4:], "damaged or cut short"),
        ("iwslt14", lambda data: b"<html>Sign in</html>", "damaged or cut short"),
        ("iwslt14", lambda data: packed("de-en.tgz", ["de-en/README"]), "has no file de-en/IWSLT14"),
    ],
)
def test_a_bad_archive_leaves_nothing_and_is_not_cached(site, tmp_path, mirrored, name, damage, message):
    site.offer(name)
    [(file, data)] = site.files.items()
    site.files[file], mirror = damage(data), tmp_path / "mirror"
    mirror.mkdir()
    if site.files[file]:
        (mirror / file).write_bytes(site.files[file])
    with pytest.raises(UserError, match=message):
        download(name, tmp_path / "out", mirror if mirrored else None)
    assert not list(tmp_path.glob("*out*"))
    site.files[file] = data
    download(name, tmp_path / "out")


@pytest.mark.parametrize("name", [name for name, corpus in CORPORA.items() if corpus.instructions])
def test_a_corpus_with_no_address_gets_instructions(tmp_path, name):
    for mirror in (None, tmp_path):
        with pytest.raises(UserError, match=f"{name} (needs a licence|has no stable address).* --mirror"):
            download(name, tmp_path / "out", mirror)


@pytest.mark.parametrize("name", [name for name, corpus in CORPORA.items() if corpus.files])
def test_a_stand_in_is_marked_and_uses_no_network(tmp_path, name, monkeypatch):
    monkeypatch.delattr(module, "fetch")
    download(name, tmp_path / "out", stand_in=True, head=30)
    paths = [path for path in (tmp_path / "out").iterdir() if path.name != "download.json"]
    assert CORPORA[name].convert or {path.name for path in paths} == CORPORA[name].files.keys()
    assert all(0 < path.read_text(encoding="utf-8").count("\n") <= 30 for path in paths)
    assert partial_reasons(paths)[0] == f"{name}: a generated stand-in" and not partial_reasons([tmp_path / "out/mine"])


def test_plain_files_that_are_not_the_whole_are_marked_or_refused(tmp_path):
    (tmp_path / "sst").mkdir()
    for name, lines in (("train.txt", 8544), ("dev.txt", 7), ("test.txt.gz", 2210)):
        (tmp_path / "sst" / name).write_bytes((gzip.compress if "gz" in name else bytes)(b"(2 a)\n" * lines))
    assert download("sst", tmp_path / "a", tmp_path)[1] == ["valid.txt has 7 lines, and the original 1,101"]
    assert download("sst", tmp_path / "b", tmp_path, head=9)[1][1] == "at most 9 lines of each file"
    assert (tmp_path / "b/test.txt").read_text() == "(2 a)\n" * 9
    with pytest.raises(UserError, match="does not have the whole of sst"):
        download("sst", tmp_path / "c", tmp_path, whole=True)
    assert not (tmp_path / "c").exists()


def test_the_shared_corpora_as_a_mirror(shared, tmp_path):
    whole = {"multi30k", "ptb", "wikitext-2", "sst"}
    for name in whole | {"wmt14", "europarl", "iwslt14", "enwik8", "snli", "quora-bimpm", "glove"}:
        download(name, tmp_path / name, shared / "data")
        assert bool(json.loads((tmp_path / name / "download.json").read_text())["partial"]) == (name not in whole)
    counts = {path.name: path.read_bytes().count(b"\n") for path in (tmp_path / "multi30k").glob("*.en")}
    assert counts == {"train.en": 29000, "valid.en": 1014, "test.en": 1000}


def test_iwslts_test_set_keeps_its_entities(tmp_path):
    for file in CORPORA["iwslt14"].files.values():
        copy = tmp_path / file.samples[0]
        copy.parent.mkdir(exist_ok=True)
        copy.write_text('<?xml version="1.0"?>\n<seg id="1">R&amp;D</seg>\n')
    download("iwslt14", tmp_path / "out", tmp_path)
    assert (tmp_path / "out/test.en").read_text() == "R&amp;D\n"


def test_wsj_takes_dyers_sections_and_repeats_their_mistake(tmp_path):
    for number in ("0101", "0201", "2101", "2201", "2301", "2423", "2424", "2425"):
        (tmp_path / "wsj" / number[:2]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "wsj" / number[:2] / f"wsj_{number}.mrg").write_text(f"( (CD {number}))")
    assert "train.mrg has 2 trees, and the original 39,832" in download("wsj", tmp_path / "out", tmp_path)[1]
    found = {path.stem: [line[6:10] for line in path.read_text().splitlines()] for path in tmp_path.glob("out/*.mrg")}
    assert found == {"train": ["0201", "2101"], "valid": ["2424", "2424", "2425"], "test": ["2301"]}


def test_generated_splits_share_no_sentence(tmp_path):
    download("verb-final", tmp_path / "out")
    for language in ("de", "en"):
        lines = [line for path in (tmp_path / "out").glob(f"*.{language}") for line in path.read_bytes().splitlines()]
        assert len(set(lines)) == len(lines) == 12800
