import bz2
import gzip
import lzma
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.files import reading as text
from cas_lstm_plugins.text.files.segments import read_pairs, read_segments
from cas_lstm_plugins.text.vocabularies.units import read_lm_lines

LINES = ["Grüße [red] <s>", "", "  café\u00a0€ ", "end"]
CLEAN = "\n".join(LINES) + "\n"
SAVED_AS = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no final newline": CLEAN[:-1].encode(),
    "nfd": unicodedata.normalize("NFD", CLEAN).encode(),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "xz": lzma.compress(CLEAN.encode()),
    "bz2": bz2.compress(CLEAN.encode()),
} | {name: f"\ufeff{CLEAN}".encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")

    def save(contents, name="a é.txt"):
        (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return folder / name

    return save


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("chunk", [1, 3, 1 << 16])
def test_every_way_of_saving_reads_alike(saved, monkeypatch, form, chunk):
    monkeypatch.setattr(text, "_CHUNK", chunk)
    assert list(text.read_lines(saved(SAVED_AS[form]))) == LINES


def test_only_lf_ends_a_line(saved):
    line = "a\rb\u2028c\u2029d\x85e\ff\tg\x0bh\x1ci"
    assert list(text.read_lines(saved(f"{line}\n{line}"))) == [line, line]


def test_a_large_file_of_cr_lines(saved):
    assert list(text.read_lines(saved("ten chars.\r" * 200_000))) == ["ten chars."] * 200_000


def test_other_encodings_are_refused_with_the_line_and_read_on_request(saved, caplog):
    path = saved(("plain\n" * 20_000 + CLEAN).encode("cp1252"))
    with pytest.raises(UserError, match=r"a é\.txt, line 20001: .*--encoding"):
        list(text.read_lines(path))
    assert list(text.read_lines(path, "cp1252"))[20_000:] == LINES
    assert not caplog.text
    list(text.read_lines(saved("Grüße"), "latin-1"))
    assert "looks like UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"a\nb\xc3", "line 2: not valid"),
        (b"a\rb\r\xff\r", "line 3: not valid"),
        (CLEAN.encode("utf-16-le"), "utf-16-le"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"a\n" + "é".encode() * 500_001 + b"\n", "line 2: longer than 1 MB"),
        (b"<srcset>\n<seg>a\n<seg>b</seg>", "line 3: <seg> and </seg>"),
        (b"<srcset>\n<seg>a\n", "line 2: this <seg> is never closed"),
        (b"<?xml version='1.0'?><page/>", "no <seg>"),
        (b"<?xml?>\n<src lang='de'><seg>a</seg></src>\n<ref><seg>b</seg></ref>", "line 3: holds both languages"),
    ],
    ids=range(10),
)
def test_refusals(saved, contents, message):
    with pytest.raises(UserError, match=message):
        list(read_segments(saved(contents)))


def test_an_endless_line_is_refused_without_reading_it_all(monkeypatch, tmp_path):
    chunks = iter([b"x" * 65536] * 1000)
    monkeypatch.setattr(text, "read_chunks", lambda path: chunks)
    with pytest.raises(UserError, match="line 1: longer"):
        list(text.read_lines(tmp_path))
    assert len(list(chunks)) > 980


def test_missing_files_folders_and_unknown_encodings(tmp_path, saved):
    for path, encoding, message in [
        (tmp_path / "no", "utf-8", "not exist"),
        (tmp_path, "utf-8", "a folder"),
        (saved("a"), "hex", "Unknown encoding"),
    ]:
        with pytest.raises(UserError, match=message):
            list(text.read_lines(path, encoding))


@given(
    st.lists(
        st.sampled_from([b"\n", b"\r", b"\xff\xfe", b"\x1f\x8b", b"<srcset>", b"<seg>", b"</seg>", b"&#55296;"])
        | st.binary(max_size=4)
    )
)
def test_any_bytes_give_lines_or_a_clear_error(saved, parts):
    try:
        lines = list(read_segments(saved(b"".join(parts))))
    except UserError as error:
        assert "a é.txt" in str(error)
    else:
        assert not any(b"\n" in line.encode() for line in lines)


def test_sgml_and_tagged_lines_give_their_segments(saved):
    sgml = '\n<refset>\n<doc>\n<title>no</title>\n<seg id="1">R&D &amp; <b> &copy</seg><seg/>\n<SEG>a\nb </SEG>'
    assert list(read_segments(saved(sgml))) == ["R&D & <b> &copy", "", "a b"]
    tagged = (
        "<url>http://a</url>\n<talkid>1</talkid>\n<title>T</title>\nOne.\n\n<3 you\n<reviewer href='x'>R</reviewer>\n"
    )
    assert list(read_segments(saved(tagged))) == ["One.", "", "<3 you"]
    assert list(read_segments(saved("<url> One.\n<title>T</title>\n"))) == ["<url> One.", "<title>T</title>"]


def test_real_sgml_and_iwslt_files(shared):
    news, talks = shared / "data/wmt-newstest", shared / "data/iwslt16-format"
    pairs = list(read_pairs(news / "sgm/newstest2014-deen-ref.en.sgm.gz", news / "newstest2014-deen.en.gz"))
    assert len(pairs) == 3003 and all(ours.split() == plain.split() for ours, plain in pairs)
    assert len(list(read_pairs(*sorted(talks.glob("*.xml"))))) == 152
    assert not any(line.startswith("<") for pair in read_pairs(*sorted(talks.glob("train.*"))) for line in pair)


@pytest.mark.parametrize(("left", "right"), [(5, 2), (2, 5), (0, 1)])
def test_unequal_sides_are_refused_with_both_counts(saved, left, right):
    with pytest.raises(UserError, match=f"a has {left} lines but .*b has {right}"):
        list(read_pairs(saved("x\n" * left, "a"), saved("y\n" * right, "b")))


def test_blank_lines_after_the_other_sides_end_are_left_out(saved, caplog):
    assert list(read_pairs(saved("x\n\n", "a"), saved("y\n\n\n \n", "b"))) == [("x", "y"), ("", "")]
    assert "b goes on after" in caplog.text
    with pytest.raises(UserError, match=r"has 1 lines but .* has 3"):
        list(read_pairs(saved("x\n", "a"), saved("y\n\nz\n", "b")))


def test_what_cannot_be_seen_in_lm_text_is_kept_and_named(saved, caplog):
    assert list(read_lm_lines(saved("a\n\nb\n"), "word")) == ["a", "", "b"] and not caplog.text
    assert list(read_lm_lines(saved("a\nb\u00a0c\n\n"), "word")) == ["a", "b\u00a0c", ""]
    assert "line 2: a no-break space" in caplog.text and "blank after line 2" in caplog.text


@pytest.mark.parametrize("space", "\u00a0\u2007\u202f")
def test_the_first_no_break_space_is_named_by_its_line_in_the_file(saved, caplog, space):
    path = saved(f"<srcset>\n<seg>a</seg>\n<seg>b{space}!</seg>\n<seg>c{space}?</seg>\n</srcset>\n")
    assert list(read_segments(path, note_no_breaks=True)) == ["a", f"b{space}!", f"c{space}?"]
    [warning] = caplog.messages
    assert "line 3: a no-break space" in warning
