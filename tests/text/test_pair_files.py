import csv
import gzip
import io
import json
import logging
import tracemalloc
import unicodedata
from xml.sax.saxutils import escape

import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.files.pairs import PairColumns, PairFile

PAIRS = [
    ("Hi", "Hallo"),
    ("Yes, the gate is open.", "Ja, das Tor ist offen."),
    ('"Wait," she said; "not yet."', "„Warte“, sagte sie; „noch nicht.“"),
    ("R&D <costs> 1,000 euros", "Die Forschung kostet 1.000 Euro"),
    ("null", "Größe"),
]
SWAPPED = [(german, english) for english, german in PAIRS]
LICENCE = "CC-BY 2.0 (France) Attribution: tatoeba.org #{}"


def delimited(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def tabbed(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def tmx(units, prologue='<?xml version="1.0"?>'):
    body = "".join(
        "<tu>" + "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit.items()) + "</tu>\n"
        for unit in units
    )
    return f'{prologue}\n<tmx version="1.4"><header srclang="en-GB"/><body>\n{body}</body></tmx>'


MEMORY = tmx({"de-DE": escape(german), "EN-GB": escape(english)} for english, german in PAIRS)
FORMS = {
    "two columns": tabbed(PAIRS),
    "with attributions": tabbed((*pair, LICENCE.format(n)) for n, pair in enumerate(PAIRS)),
    "with sentence ids": tabbed((n, english, n + 50, german) for n, (english, german) in enumerate(PAIRS)),
    "with tags and scores": tabbed(("eng", "deu", *pair, f"0.{n}") for n, pair in enumerate(PAIRS)),
    "a title and no header": tabbed([("Phrases", ""), ("", ""), *PAIRS]),
    "csv with no header": delimited(PAIRS),
    "codes": delimited([("de", "en"), *SWAPPED]),
    "three-letter codes": delimited([("deu_Latn", "eng_Latn"), *SWAPPED], delimiter="\t"),
    "language names": delimited([("German sentence", "English sentence"), *SWAPPED], delimiter=";"),
    "one language's name": delimited([("Deutsch", "English"), *SWAPPED]),
    "source and target": delimited([("Target", "Source"), *SWAPPED], quoting=csv.QUOTE_ALL, delimiter="\t"),
    "titles and gaps": delimited([("Phrases", ""), (), ("EN", "DE"), PAIRS[0], ("", ""), *PAIRS[1:]]),
    "more columns": delimited([("id", "fr", "de", "en", "note"), *((1, "Oui", *pair, "seen") for pair in SWAPPED)]),
    "json": json_lines({"de": german, "en": english, "tags": []} for english, german in PAIRS),
    "nested json": json_lines({"id": "a", "translation": {"de": german, "en": english}} for english, german in PAIRS),
    "tmx": MEMORY,
    "tmx in utf-16": MEMORY.replace('"1.0"', '"1.0" encoding="UTF-16"').encode("utf-16"),
    "tmx on one line, gzipped": gzip.compress(MEMORY.replace("\n", "").encode()),
}


@pytest.fixture
def saved(tmp_path):
    def save(contents):
        path = tmp_path / "pairs.txt"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    return save


def read(path, **wanted):
    return list(PairFile(path, PairColumns(**wanted)).read())


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pairs(saved, form):
    assert read(saved(FORMS[form]), languages=("en", "de")) == PAIRS


@pytest.mark.parametrize(
    ("form", "languages", "pairs"),
    [
        ("with attributions", (None, None), PAIRS),
        ("codes", ("de", "en"), SWAPPED),
        ("nested json", ("de", "en"), SWAPPED),
        ("source and target", (None, None), PAIRS),
        ("tmx", ("en", "de"), PAIRS),
    ],
)
def test_with_no_options_the_file_decides_and_the_choice_is_told(saved, caplog, form, languages, pairs):
    caplog.set_level(logging.INFO, "cas_lstm_plugins.text")
    file = PairFile(saved(FORMS[form]))
    assert file.languages == languages
    assert list(file.read()) == pairs
    assert "the source is column" in caplog.text


def test_columns_by_option(saved):
    assert read(saved(FORMS["with attributions"]), columns=("2", "1")) == SWAPPED
    assert read(saved(delimited([("Frage", "Antwort"), *PAIRS])), columns=("antwort", "frage")) == SWAPPED
    assert read(saved(FORMS["nested json"]), columns=("en", None)) == PAIRS


@pytest.mark.parametrize("first", [("cat", "Katze"), ("No", "So"), ("Polish", "Polnisch")])
def test_a_first_pair_that_resembles_a_language_is_no_header(saved, first):
    assert read(saved(tabbed([first, *PAIRS]))) == [first, *PAIRS]


def test_quotes_in_a_tsv_are_judged_from_the_whole_file(saved):
    plain = [(f"word {n}", f"Wort {n}") for n in range(300)]
    quoted = [('"Stop."', '"Halt."'), ('"Go on', '"Weiter'), ('now."', 'jetzt."')]
    assert read(saved(tabbed(plain + quoted))) == plain + quoted
    assert read(saved(tabbed(plain + quoted[:1]))) == plain + quoted[:1]
    assert read(saved(delimited(plain + quoted, delimiter="\t"))) == plain + quoted


def test_a_line_break_in_a_cell_stays_in_its_pair(saved):
    assert read(saved(delimited([("en", "de"), ("one\ntwo", "eins"), ("", "leer")]))) == [
        ("one two", "eins"),
        ("", "leer"),
    ]


def test_references_can_be_had_as_they_were_typed(saved):
    decomposed = unicodedata.normalize("NFD", "Café")
    path = saved(json_lines([{"fr": decomposed, "de": decomposed}]))
    assert read(path) == [("Café", "Café")]
    assert list(PairFile(path).read(compose=False)) == [("Café", decomposed)]


def test_a_tmx_loses_its_formatting_and_its_incomplete_units(saved, caplog):
    bold = '<bpt i="1">&lt;b></bpt>Press<ept i="1">&lt;/b></ept> <hi>here</hi><!-- why -->.'
    units = [{"en": bold, "de": "Hier<ph>{1}</ph> drücken.", "fr": "Ici."}, {"en": "Only", "fr": "Seul"}]
    assert read(saved(tmx(units)), languages=("en", "de")) == [("Press here.", "Hier drücken.")]
    assert "1 units lack one of the two languages" in caplog.text


def test_a_tmx_never_expands_an_entity(saved, tmp_path):
    (tmp_path / "other").write_text("contents of another file")
    for definition in ('"some text"', f'SYSTEM "{(tmp_path / "other").as_uri()}"'):
        path = saved(tmx([{"en": "a &word;", "de": "b"}], f"<!DOCTYPE tmx [<!ENTITY word {definition}>]>"))
        with pytest.raises(UserError, match="the entity &word; is not expanded"):
            read(path)
    assert read(saved(tmx([{"en": "a", "de": "b"}], '<!DOCTYPE tmx SYSTEM "tmx14.dtd">'))) == [("a", "b")]


@pytest.mark.parametrize(
    ("contents", "wanted", "message"),
    [
        (FORMS["codes"], {"languages": ("en", "fr")}, "no column in the language 'fr'.*1 'de', 2 'en'"),
        (MEMORY, {"languages": ("en", "fr")}, "no column in the language 'fr'"),
        (FORMS["more columns"], {}, "not clear which two columns.*--source-lang"),
        (FORMS["codes"], {"columns": ("1", "de")}, "both source and target"),
        ("en-US,en-GB,de\ncolor,colour,Farbe\n", {"languages": ("en", "de")}, "2 columns in the language 'en'"),
        ("a\tb\tc\nd\te\tf\n", {}, "not clear which two columns.*--source-column"),
        ("One line.\nAnother line.\n", {}, "has one column"),
        ("a\tb\nc\nd\te\n", {}, "line 2: has 1 cells"),
        ('a\tb\n"c" d\te\nf\tg\th\n', {}, "line 3: has 3 cells"),
        ('{"en": "a", "de": "b"}\n{"en": "c"}\n', {}, "line 2: 'de' is missing"),
        (MEMORY[:-20], {}, "cannot be read as well-formed XML"),
        ("en,de\n", {}, "has no pairs"),
        ("", {}, "has no pairs"),
    ],
    ids=range(13),
)
def test_refusals(saved, contents, wanted, message):
    with pytest.raises(UserError, match=message):
        read(saved(contents), **wanted)


@pytest.mark.parametrize("write", [tabbed, delimited, lambda rows: json_lines({"en": a, "de": b} for a, b in rows)])
def test_pairs_are_read_as_a_stream(saved, write):
    path = saved(write((f"{'word ' * 200}{n}", f"{'Wort ' * 200}{n}") for n in range(4000)))
    file = PairFile(path)
    tracemalloc.start()
    count = sum(1 for _ in file.read())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 4000
    assert peak < path.stat().st_size / 8
