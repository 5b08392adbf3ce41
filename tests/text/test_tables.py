"""Every format of table gives the same rows, and what is ambiguous is refused with its cause."""

import contextlib
import csv
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.files.pairs import PairColumns, PairFile
from cas_lstm_plugins.text.files.reading import STDIN
from cas_lstm_plugins.text.files.segments import TextLayout, read_pairs, read_segments
from cas_lstm_plugins.text.labelled.columns import ColumnSpec
from cas_lstm_plugins.text.labelled.examples import read_labelled, read_rows
from cas_lstm_plugins.text.tables import records
from cas_lstm_plugins.text.tables.opening import name_counter, open_table
from cas_lstm_plugins.text.tables.table import spreadsheet_row

ROWS = [("Тёплый, смешной", "yes"), ('"Fine" | she said', "no"), ("n/a", "yes"), ("null", "no"), ("NA", "no")]
PAIRS = [
    ("The baker opens the shop at six every morning.", "Le boulanger ouvre la boutique à six heures chaque matin."),
    ("We waited for the train in the rain.", "Nous avons attendu le train sous la pluie."),
    ("Her brother has never seen the sea.", "Son frère n'a jamais vu la mer."),
]


def objects(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def as_csv(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue().encode()


def as_tabs(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows).encode()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(objects(rows)), file := io.BytesIO())
    return file.getvalue()


def as_workbook(*sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def as_markdown(rows):
    header, *body = ("| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n".join(["# Results", "", header, "|:--" * len(rows[0]) + "|", *body]).encode()


def as_tmx(units, source="en"):
    variants = ("".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit) for unit in units)
    body = "".join(f"<tu>{own}</tu>\n" for own in variants)
    return f'<tmx><header srclang="{source}"/><body>\n{body}</body></tmx>'.encode()


WRITERS = {
    "csv": as_csv,
    "tsv": as_tabs,
    "parquet": as_parquet,
    "parquet, gzipped": lambda rows: gzip.compress(as_parquet(rows), mtime=0),
    "workbook": as_workbook,
    "workbook with notes": lambda rows: as_workbook([["Notes"], ["Made in May"]], [["Export"], [], *rows], []),
    "json array": lambda rows: json.dumps(objects(rows)).encode(),
    "json array, indented": lambda rows: json.dumps(objects(rows), indent=2, ensure_ascii=False).encode("utf-16"),
    "json rows": lambda rows: json.dumps(rows).encode(),
    "json lines": lambda rows: "\n".join(map(json.dumps, objects(rows))).encode(),
    "markdown": as_markdown,
}


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="table"):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return tmp_path / name

    return save


def labelled(path):
    return [(*example.texts, example.label) for example in read_labelled(path, ColumnSpec()).examples]


def pairs(path, *languages, **wanted):
    return list(PairFile(path, PairColumns(languages or (None, None), **wanted)).read())


def column(path, name):
    return list(read_segments(path, layout=TextLayout(name)))


def to_classify(path, sides=1):
    blocks = read_rows(path, ColumnSpec(needs_label=False, sides=sides), plain=False)
    return [row and "\t".join(row.texts) for block in blocks for row in block]


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_serves_every_reader(saved, form):
    path = saved(WRITERS[form]([("id", "text", "label"), *((n, *row) for n, row in enumerate(ROWS))]))
    assert labelled(path) == ROWS
    assert column(path, "text") == [text for text, _ in ROWS]
    assert column(path, "id") == list("01234")
    path = saved(WRITERS[form]([("fr", "en"), *(pair[::-1] for pair in PAIRS)]))
    assert pairs(path, "en", "fr") == PAIRS
    assert list(read_pairs(path, path, layout=TextLayout("en", reference_column="fr"))) == PAIRS


@pytest.mark.parametrize("form", ["parquet", "workbook", "json array"])
def test_the_new_formats_come_through_a_pipe_and_are_never_running_text(saved, monkeypatch, form):
    contents = WRITERS[form]([("text",), ("warm",), (None,), ("cold",)])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(contents))))
    assert [text or "" for text in to_classify(STDIN)] == ["warm", "", "cold"]
    with pytest.raises(UserError, match=r"not running text\. Name its column"):
        list(read_segments(saved(contents)))


def test_a_json_array_may_be_one_long_line_or_bare_texts(saved):
    rows = [("word " * 1000, str(n % 2)) for n in range(300)]
    assert labelled(saved(WRITERS["json array"]([("text", "label"), *rows]))) == rows
    assert to_classify(saved('["warm", "cold"]')) == ["warm", "cold"]


def test_a_workbook_with_two_tables_and_files_past_the_limits_are_refused(saved, monkeypatch):
    rows = [("text", "label"), *ROWS]
    with pytest.raises(UserError, match="has tables in the sheets"):
        labelled(saved(as_workbook(rows, rows)))
    with pytest.raises(UserError, match="line 1: has a cell of more than 1 MB"):
        labelled(saved(as_parquet([rows[0], ("a" * 1_000_001, "yes")])))
    monkeypatch.setattr(records, "MAX_WHOLE_BYTES", 20_000)
    with pytest.raises(UserError, match="holds more than"):
        labelled(saved(as_workbook([rows[0], ("a" * 30_000, "yes")])))


@pytest.mark.parametrize(
    ("form", "missing"),
    [
        *(("csv", value) for value in ("NA", "NaN", "#N/A", "")),
        ("tsv", "NA"),
        ("tsv", "NULL"),
        ("workbook", "#N/A"),
        ("workbook", None),
        ("parquet", None),
        ("json lines", float("nan")),
        ("json array", None),
    ],
)
def test_a_missing_value_is_no_label_and_no_reference(saved, form, missing):
    path = saved(WRITERS[form]([("text", "label"), ("null", missing), ("NA", "n/a")]))
    assert labelled(path) == [("null", ""), ("NA", "n/a")]
    path = saved(WRITERS[form]([("en", "de"), ("rain", missing), ("zero", "null")]))
    layout = TextLayout("en", reference_column="de")
    expected = [("rain", ""), ("zero", "null")]
    assert pairs(path) == list(read_pairs(path, path, layout=layout)) == expected
    assert list(read_pairs(path, saved(path.read_bytes(), "copy"), layout=layout)) == expected


def test_na_is_a_label_where_the_file_says_that_it_is_text(saved):
    assert labelled(saved('"text","label"\n"Ohio","NA"\n"Mars",NA\n')) == [("Ohio", "NA"), ("Mars", "")]
    assert labelled(saved(as_parquet([("text", "label"), ("Ohio", "NA")]))) == [("Ohio", "NA")]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("between", [0, 1, 30])
@pytest.mark.parametrize("has_short_rows", [False, True])
def test_stray_quotes_swallow_no_row(saved, delimiter, between, has_short_rows):
    texts = ["first", '"Splendid', *(f"row {n}" for n in range(between)), 'a disc of 7"', "last"]
    notes = [[] if has_short_rows and n % 2 else ["seen"] for n in range(len(texts))]
    rows = [["text", "label", "note"], *([text, "ok", *note] for text, note in zip(texts, notes, strict=True))]
    try:
        assert labelled(saved("\n".join(map(delimiter.join, rows)))) == [(text, "ok") for text in texts]
    except UserError as error:
        assert "line 3: a cell begins with a quote" in str(error)


@pytest.mark.parametrize(
    "rows", ['text,label\n"a, b",x\n"Opens,x\ncloses",y', 'label,text\nx,"a, b"\ny,"Opens\nx,closes"']
)
def test_stray_quotes_are_found_beside_proper_ones(saved, rows):
    with pytest.raises(UserError, match="line 3: a cell begins with a quote, and takes in"):
        labelled(saved(rows))


def test_paragraphs_in_a_cell_are_not_taken_for_rows(saved):
    rows = [("Dear Sir, hello\nit cost 1,200\nand, goodbye,\nAnn", "a"), ("nice,cheap\nwould return,yes\nok", "b")]
    assert labelled(saved(as_csv([("text", "label"), *rows]))) == rows


@pytest.mark.parametrize(
    "words",
    [
        ['"Wait,"', "he", "said,", "softly."],
        ['"Wait,"', "or", '"run"'],
        ['"Wait', "for", 'me"', '"now"'],
        ['"run"', "a"],
    ],
)
def test_quoted_speech_in_a_tsv_or_a_single_column_stays_as_written(saved, words):
    assert column(saved(as_tabs([("item", "word"), *enumerate(words)])), "word") == words
    assert column(saved(as_tabs([("word", "item", "note"), *((word, 1) for word in words[1:])])), "word") == words[1:]
    assert column(saved("\n".join(["word", *words])), "word") == words


def test_a_spreadsheets_quotes_go_and_doubtful_ones_are_refused(saved):
    excel = 'id\ttext\n1\t"Yes, now"\n2\tLater\n3\t"No, never"\n4\t"Well, soon"\n'
    assert column(saved(excel), "text") == ["Yes, now", "Later", "No, never", "Well, soon"]
    assert column(saved('text\n"Yes, now"\n"two\nlines"\nLater\n'), "text") == ["Yes, now", "two lines", "Later"]
    for doubtful in ('id\ttext\n1\t"Wait,"\n2\t"No,"\n3\t"Yes,"\n', 'text\n"Opens\nnothing\ncloses"\n'):
        with pytest.raises(UserError, match="line 2: the quotes may be part of the text"):
            column(saved(doubtful), "text")


@pytest.mark.parametrize(
    "header",
    [
        ("Français", "Anglais"),
        ("Französisch", "Englisch"),
        ("французский", "английский"),
        ("法语", "英语"),
        ("Frans\u0131zca", "İngilizce"),
        ("Tiếng Pháp", "Tiếng Anh"),
    ],
)
def test_a_header_may_name_the_languages_in_any_language(saved, header):
    path = saved(as_tabs([header, *(pair[::-1] for pair in PAIRS)]))
    assert pairs(path, "en", "fr") == PAIRS
    assert PairFile(path).languages == ("fr", "en")


@pytest.mark.parametrize("header", [[], [("Links", "Rechts")], [("source", "target")]])
def test_columns_in_the_opposite_order_to_the_languages_are_refused(saved, header):
    path = saved(as_tabs([*header, *PAIRS]))
    assert pairs(path, "en", "fr")[-3:] == PAIRS
    with pytest.raises(UserError, match=r"opposite order.*--source-column 2 --target-column 1"):
        pairs(path, "fr", "en")
    assert pairs(path, "fr", "en", columns=("1", "2"))[-3:] == PAIRS


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ("Close it<ph>&lt;br/></ph>and go.", "Close it and go."),
        ("Done.<ph/>Next", "Done. Next"),
        ("Keep <ph>{0}</ph> rows<ph>{1}</ph>.", "Keep rows."),
        ("One<ept>&lt;/li></ept><bpt>&lt;li></bpt>Two", "One Two"),
        ("<bpt>&lt;b></bpt>B<ept>&lt;/b></ept>old", "Bold"),
    ],
)
def test_a_memorys_codes_neither_join_words_nor_part_them(saved, segment, text):
    assert pairs(saved(as_tmx([[("en", segment), ("fr", "Oui")]]))) == [(text, "Oui")]


def test_a_language_takes_all_its_regions(saved):
    codes = [("en", "fr-CA"), ("en-GB", "fr-FR"), ("EN_us", "fr")]
    path = saved(as_tmx(zip(own, pair, strict=True) for own, pair in zip(codes, PAIRS, strict=True)))
    assert pairs(path, "en", "fr") == pairs(path) == PAIRS
    assert pairs(path, "en_GB", "fr") == PAIRS[1:2]
    assert pairs(saved(as_tmx([[("en-GB", "colour"), ("en-US", "color")]], "en-US"))) == [("color", "colour")]


@pytest.mark.parametrize(
    ("contents", "kind"),
    [
        ("# text = Llueve\n1\tLlueve\tllover\tVERB\t_\t_\t0\troot\t_\t_\n\n", "CoNLL-U"),
        ("1-2\tDel\t_\t_\t_\t_\t_\t_\t_\t_\r\n1\tDe\tde\tADP\t_\t_\t0\troot\t_\t_\r\n", "CoNLL-U"),
        ("Anna NNP B-PER\nsingt VVFIN O\n. $. O\n\nJa ADV O\n", "CoNLL-2003"),
        ('# Title\nmsgid "Open"\nmsgstr "Ouvrir"\n', "a gettext catalogue"),
        ('<?xml version="1.0"?>\n<xliff version="2.0"><file/></xliff>', "XLIFF"),
        ('<dataset id="t">\n<doc><src lang="a"><seg>x</seg></src><ref lang="b"><seg>y</seg></ref></doc>', "WMT's XML"),
    ],
)
def test_other_formats_are_refused_under_their_own_names(saved, contents, kind):
    for read in (labelled, pairs, to_classify, lambda path: column(path, "2"), lambda path: list(read_segments(path))):
        with pytest.raises(UserError, match=f"is {kind}"):
            read(saved(contents))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", "| text | label |\n|---|---|\n| Rain | wet |"),
        ("a.MD", '<?xml version="1.0"?>\n\nRain.'),
        ("a.markdown", '{"text": "Rain"}'),
        ("-", "|source|target|\n|---|---|\n|Rain|Regen|"),
        ("-", "1\n00:00:01,000 --> 00:00:02,000\nRain.\n\n2\n00:00:03,000 --> 00:00:04,000\nYes,sun."),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n<v Ann>Rain."),
    ],
)
def test_documents_are_lines_however_they_begin(saved, monkeypatch, name, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert list(read_segments(STDIN if name == "-" else saved(text, name))) == text.split("\n")


@pytest.mark.parametrize("text", ["Comment\nfine", "Text!\nfine\npoor", "id,text\n1,fine\n2,poor", "Tweet\tfine\na\tb"])
def test_standard_input_and_txt_files_are_lines_to_classify(saved, monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert to_classify(STDIN) == to_classify(saved(text, "a.txt")) == text.split("\n")


def test_lines_that_cannot_be_pairs_are_a_table_for_a_model_of_pairs(saved):
    assert to_classify(saved("gold_label\tsentence1\tsentence2\n-\ta\tb\n", "snli.txt"), sides=2) == ["a\tb"]
    assert to_classify(saved("premise\thypothesis\n", "pairs.txt"), sides=2) == ["premise\thypothesis"]


def test_formulas_stay_text_and_ids_still_join():
    formulas = ["=1+1", "=total", "@SUM(A1)", " +A1", "-2+3", "+cmd|' /C calc'!A0", '-HYPERLINK("x")']
    others = ["-aB3_x-Y", "+44 20 7946 0000", "@anna", "-LRB-", "-1.5e+3", "007", "-", "=", '"open']
    [found] = csv.reader([spreadsheet_row([*formulas, *others, "a\tb", 2])], delimiter="\t")
    assert found == [*(f"'{cell}" for cell in formulas), *others, "a b", "2"]


def damaged(contents, edits):
    for start, gone, piece in edits:
        start %= len(contents) + 1
        contents = contents[:start] + piece + contents[start + gone :]
    return contents


def damaged_inside(archive, member, edits):
    """Damage to a zip's own bytes would only ever fail its checksum."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), edits if member in name else []))
    return file.getvalue()


@pytest.fixture(scope="module")
def samples():
    rows = [("id", "text", "label", "en", "fr"), *((n, *ROWS[n], *PAIRS[n]) for n in range(3))]
    return {form: write(rows) for form, write in WRITERS.items()} | {
        "no header": as_tabs(ROWS),
        "one column": b'text\n"a, b"\nc\n',
        "hint": b"sep=;\ntext;label\na;b\n",
        "fasttext": b"__label__a warm\n__label__b cold\n",
        "tmx": as_tmx([[("en-GB", "a<ph>b</ph>c"), ("fr", "<hi>d</hi>")]] * 2),
    }


PIECES = [*'"\t\n\r,;|[]{}<>&\\\0-', "", '""', "NA", "NaN", "null", "\\ud800", "9" * 5000, "text", "é", "²", "<?a?>"]
EDITS = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 8), st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=3)),
    max_size=5,
)
READERS = [
    labelled,
    pairs,
    to_classify,
    lambda path: to_classify(path, sides=2),
    lambda path: column(path, "text"),
    lambda path: list(read_segments(path)),
    lambda path: list((table := open_table(path, name_counter())).rows(range(table.width))),
]


@settings(max_examples=max(300, settings().max_examples))
@given(data=st.data(), edits=EDITS, member=st.sampled_from(["", "sheet", "workbook", "styles", "sharedStrings"]))
def test_only_a_user_error_comes_out_of_a_damaged_table(samples, tmp_path_factory, data, edits, member):
    form = data.draw(st.sampled_from(sorted(samples)))
    inside = member and form.startswith("workbook")
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(damaged_inside(samples[form], member, edits) if inside else damaged(samples[form], edits))
    for read in READERS:
        with contextlib.suppress(UserError):
            read(path)
