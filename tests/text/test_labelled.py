import csv
import io
import json
import logging
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.files.reading import read_lines
from cas_lstm_plugins.text.labelled.columns import ColumnSpec
from cas_lstm_plugins.text.labelled.examples import read_labelled, read_rows
from cas_lstm_plugins.text.labelled.labels import label_key, label_numbers, learn_labels
from cas_lstm_plugins.text.vocabularies.tokenizers import Tokenizer
from cas_lstm_plugins.text.vocabularies.vectors import read_vectors

ROWS = [
    ("Good, really; good", "pos"),
    ('"Fine" she said', "neg"),
    ("n/a", "pos"),
    ("null", "neg"),
    ("=1+1 [red]", "neg"),
]


def parse(lines, name, spec, binary=False):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        path = Path(Path(name).name)
        path.write_bytes("\n".join(lines).encode())
        return read_labelled(path, spec, binary=binary)


def read(text, binary=False, **spec):
    examples = parse(text.split("\n"), "file", ColumnSpec(**spec), binary).examples
    return [(*example.texts, example.label) for example in examples]


def written(rows, **dialect):
    csv.writer(file := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("above", [[], [["My reviews, 2024"], []], [["Export", ""], ["", ""]], [["Comment", ""]]])
@pytest.mark.parametrize("header", [["text", "label"], [" Review ", "SENTIMENT"], ["Opinion", "Label"]])
def test_tables_as_spreadsheets_save_them(delimiter, quoting, above, header):
    assert read(written([*above, header, *ROWS, ["", ""]], delimiter=delimiter, quoting=quoting)) == ROWS


@given(
    texts=st.lists(st.text('ab ,;\t"|\n', max_size=8).map(lambda text: f"x{text}"), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t"),
)
def test_any_text_that_the_csv_module_writes_comes_back(texts, delimiter):
    rows = [(text, str(n % 2)) for n, text in enumerate(texts)]
    try:
        assert read(written([("text", "label"), *rows], delimiter=delimiter)) == rows
    except UserError as error:  # stray quotes would give the very same file
        assert "look like rows" in str(error) and any("\n" in text and delimiter in text for text in texts)


@given(
    st.text('{}[]":,;\t\n(0) 1atextlabel', max_size=40),
    st.booleans(),
    st.sampled_from(["", "text,label\n", "(2 a)\n", '{"text": "a", "label": 1}\n']),
)
def test_anything_gives_examples_or_a_clear_error(text, needs_label, start):
    try:
        assert all(len(row) in (2, 3) for row in read(start + text, needs_label=needs_label))
    except UserError as error:
        assert str(error).startswith("file")


def test_bare_quotes_in_tab_separated_text_lose_no_row():
    rows = [('"Opens here', "a"), ("nothing", "b"), ('closes here"', "a"), ('"whole"', "b")]
    assert read("\n".join(map("\t".join, [("sentence", "label"), *rows]))) == rows


def test_a_title_or_an_example_with_a_column_name_is_no_header():
    assert read(written([("Review", "2024"), ("text", "label"), *ROWS])) == ROWS
    rows = [("fine", "a"), ("poor", "b"), ("comment", "a"), ("dull", "b")]
    assert read(written(rows)) == rows
    assert read("text,spam\nbuy,spam\nhello,ham") == [("buy", "spam"), ("hello", "ham")]


@pytest.mark.parametrize(
    ("name", "text", "texts", "warning"),
    [
        ("a.csv", 'id,text\n1,a\n,\n\n2,"b\n\nc"\n', ["a", None, None, "b\n\nc"], ""),
        ("a.csv", "text\na\n\nb\n", ["a", None, "b"], ""),
        ("a.csv", "Opinion\na\n", ["Opinion", "a"], "no known header"),
        ("a", '{"text": "a"}\n\n{"text": "b"}\n', ["a", None, "b"], ""),
        ("a", "sep=;\nid;text\n1;a\n", ["a"], ""),
        ("a", "Export\nid,text\n1,a\n", ["Export", "id,text", "1,a"], "may be a table"),
        ("a", "a\tpos\nb\tneg\n", ["a\tpos", "b\tneg"], "may be a table"),
        ("a", "id,feedback\n1,good\n2,bad\n", ["good", "bad"], ""),
        ("a", "key,remark\nk1,good\n", ["key,remark", "k1,good"], "may be a table"),
        ("a", "__label__x good\n\nbad\n", ["good", None, "bad"], ""),
        ("a", "(3 stars) good, I think\nbad, I think\n", ["(3 stars) good, I think", "bad, I think"], ""),
    ],
)
def test_every_row_to_classify_keeps_its_place(tmp_path, caplog, name, text, texts, warning):
    caplog.set_level(logging.WARNING, "cas_lstm_plugins.text")
    (tmp_path / name).write_text(text)
    rows = [row for block in read_rows(tmp_path / name, ColumnSpec(needs_label=False, sides=1), False) for row in block]
    assert [row and row.texts for row in rows] == [text and (text,) for text in texts]
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_a_kept_column_is_never_guessed_to_be_text():
    table = ["ticket,description", "A1,good film"]
    [example] = parse(table, "a", ColumnSpec(needs_label=False, sides=1, kept=["ticket"])).examples
    assert (example.texts, example.kept) == (("good film",), ("A1",))
    with pytest.raises(UserError, match="not clear which columns"):
        parse(table, "a", ColumnSpec(needs_label=False, sides=2, kept=["ticket"]))


def test_json_lines_and_the_spellings_of_a_label():
    labels = [1, "1", 1.0, True, " Positive ", "positive", "positive", None]
    examples = parse(
        [json.dumps({"id": 3, "Text": "a", "label": label}) for label in labels], "file", ColumnSpec()
    ).examples
    assert examples.pop().label == ""
    assert learn_labels([example.label for example in examples], "file") == ["1", "positive", "true"]
    assert label_numbers(examples, ["1", "positive", "true"], "file") == [0, 0, 0, 2, 1, 1, 1]
    with pytest.raises(UserError, match="file, line 4: the label 'true' is not in the training data"):
        label_numbers(examples, ["1", "positive"], "file")


def test_columns_by_option_and_with_no_header():
    assert read("a,b,c\nx,y,z", texts=["c", "A"], label="b") == [("z", "x", "y")]
    assert read("x,y,z\nu,v,w", texts=["3"], label="1") == [("z", "x"), ("w", "u")]
    rows = [(f"words {n}", ("review", "news")[n % 2]) for n in range(30)]
    assert read(written(rows)) == read(written(row[::-1] for row in rows)) == rows
    assert read("1\ta -LRB- b\tc\t17\n0\td\te\t18") == [("a ( b", "c", "1"), ("d", "e", "0")]
    assert read("gold_label\tsentence1\tsentence2\n-\ta\tb") == [("a", "b", "")]
    assert read("text,label\na,-") == [("a", "-")]


@pytest.mark.parametrize("word", ["Comment", "review", "Label", "id"])
def test_a_text_that_is_a_columns_name_loses_no_row(word):
    texts = [f"remark {n}" for n in range(12)]
    texts[8] = word
    labels = ["rare" if text == word else "usual" for text in texts]
    rows = list(zip(texts, labels, strict=True))
    assert read(written(rows)) == rows
    assert read(written(enumerate(texts)), needs_label=False, sides=1) == [(text, "") for text in texts]


def test_a_header_that_may_be_an_example_draws_a_warning(caplog):
    assert read("Comment,a\nfine,b\npoor,a") == [("fine", "b"), ("poor", "a")]
    assert "line 1 is read as the header" in caplog.text


def test_a_header_with_one_known_name_is_found_below_a_gap():
    assert read(written([("Exported", "today"), (), ("Opinion", "Label"), *ROWS])) == ROWS


def test_thousands_are_not_decimal_zeros():
    labels = ["1", "1,000", "10", "10.000", "1,00", "10.0", "1.000e+01"]
    rows = read(written([("text", "label"), *(("a", label) for label in labels)]))
    assert [label_key(label) for _, label in rows] == ["1", "1,000", "10", "10.000", "1", "10", "10"]


@pytest.mark.parametrize("usual", [(), ("Review", "Label")])
def test_numbers_are_never_preferred_to_text_and_the_choice_is_told(caplog, usual):
    caplog.set_level(logging.INFO, "cas_lstm_plugins.text")
    table = "Review,What they wrote\n1,warm\n2,dull"
    assert read(table, needs_label=False, sides=1, usual=usual) == [("warm", ""), ("dull", "")]
    assert "the text is column 'What they wrote'" in caplog.text
    assert read("text,label\n12,even\n7,odd") == [("12", "even"), ("7", "odd")]


def test_a_label_with_one_row_draws_a_warning(caplog):
    assert learn_labels(["0", "1", "0", "1"], "file") == ["0", "1"] and "one row" not in caplog.text
    assert learn_labels(["0", "1", "0", "1", "2"], "file") == ["0", "1", "2"]
    assert "only one row with the label '2'" in caplog.text


def test_fasttext_lines():
    lines = '__label__pos warm, "funny"\n\ndull; slow __label__neg\n__label__neg\tcold\nno label'
    assert read(lines) == [('warm, "funny"', "pos"), ("dull; slow", "neg"), ("cold", "neg"), ("no label", "")]


def test_a_folder_for_each_class(tmp_path):
    files = {"sad/2.txt": "Rain.\r\nMore rain.\r\n", "glad/1": "Sun.", "glad/.DS_Store": "", "unsup/3": "?", "urls": ""}
    for name, text in files.items():
        path = tmp_path / "train" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    examples = read_labelled(tmp_path / "train", ColumnSpec()).examples
    assert [(*example.texts, example.label) for example in examples] == [("Sun.", "glad"), ("Rain.\nMore rain.", "sad")]
    with pytest.raises(UserError, match=r"sad/2\.txt: the label 'sad' is not in"):
        label_numbers(examples, ["glad", "calm"], "train")
    with pytest.raises(UserError, match="holds the folder glad, so it is not one class"):
        read_labelled(tmp_path, ColumnSpec())
    with pytest.raises(UserError, match="has no folders in it"):
        read_labelled(tmp_path / "train" / "sad", ColumnSpec())


@pytest.mark.parametrize("placeholder", ["-1", "?", "hidden"])
def test_hidden_labels_are_named_as_such(placeholder):
    examples = parse(["text,label", f"a,{placeholder}", f"b,{placeholder}"], "test.csv", ColumnSpec()).examples
    with pytest.raises(UserError, match=r"test\.csv has no labels.*casctl classify"):
        label_numbers(examples, ["0", "1"], "test.csv")


def test_trees():
    [tree] = parse(["(3 (2 -LRB-) (4 (1 8\u00a01\\/2) (4 shines)))"], "file", ColumnSpec(), binary=True).examples
    assert (tree.texts, tree.label) == (("( 8\u00a01/2 shines",), "positive")
    assert tree.parts == [
        ("(", ""),
        ("8\u00a01/2", "negative"),
        ("shines", "positive"),
        ("8\u00a01/2 shines", "positive"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("review,comment,label\na,b,c", "--text-column .*1 'review', 2 'comment', 3 'label'"),
        ("date,score,label\n2024-03-01,2,a", "Give --text-column"),
        ("text,class,category\na,b,c", "Give --label-column"),
        ("text,label\na,b\nc,d,e", "line 3: has 3 cells"),
        ('text,label\na,b\n"c,d\ne,f', "line 3: a cell begins with a quote"),
        (written([("Opinion", "Stars"), *((f"t{n}", n % 2) for n in range(8))]), "may be a header"),
        ('{"text": "a", "label": 1}\n{"text": "a', "line 2: not a JSON object"),
        ('{"text": "a", "label": [1, 2]}', "several labels"),
        ('{\n"rows": [{"text": "a", "label": 1}]}', "one array of them"),
        ("```\ntext,label\na,b\n```", "line 4: a code fence"),
        ("<?xml version='1.0'?>\n<reviews/>", "is XML"),
        ("__label__a x\n__label__a __label__b y", "line 2: 'label' has several labels"),
        ("index\tsentence\n0\tgood", "no labels.*casctl classify"),
        ("(2 (2 a) (2 b))\n(2 (2 a)", "line 2: not a tree"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("file", "rows", "labelled"),
    [
        ("snli/snli_1.0_dev.jsonl.gz", 10_000, 9842),
        ("snli/txt-head/snli_1.0_dev.txt", 14, 14),
        ("quora/bimpm-format/dev.tsv", 10, 10),
        ("sst/test.txt.gz", 2210, 1821),
    ],
)
def test_real_corpora(shared, file, rows, labelled):
    examples = parse(read_lines(shared / "data" / file), file, ColumnSpec(), binary=True).examples
    assert (len(examples), sum(bool(example.label) for example in examples)) == (rows, labelled)
    assert {len(example.texts) for example in examples} == {1 if "sst" in file else 2}


def test_the_treebanks_phrases_are_the_papers(shared):
    trees = parse(read_lines(shared / "data/sst/train.txt.gz"), "train", ColumnSpec()).examples
    labels = [label for tree in trees for label in (tree.label, *(label for _, label in tree.parts))]
    assert (len(labels), len(labels) - labels.count("2")) == (318_582, 98_794)


def test_words():
    assert Tokenizer()("It isn't bad. Really,  8\u00a01/2!") == "it is n't bad . really , 8\u00a01/2 !"
    assert Tokenizer("spaces", cased=True)("It isn't\tbad.") == "It isn't bad."


@pytest.mark.parametrize("header", ["", "6 2\n"])
def test_vectors(tmp_path, header):
    (path := tmp_path / "vectors").write_text(header + "The 1 1\nthe 2 2 \n. . . 3 3\n. 4 4\nParis 5 5\nPARIS 6 6\n")
    found = read_vectors(path, {"the", ".", "paris", "absent"}, cased=False)
    assert {word: vector.tolist() for word, vector in found.items()} == {"the": [2, 2], ".": [4, 4], "paris": [5, 5]}
    assert list(read_vectors(path, {"The", "paris"}, cased=True)) == ["The"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2\nb 1", "line 2: has 1 numbers"),
        ("3 1\na 1", "announces 3"),
        ("a 1 nan", "finite"),
        ("b 1 2", "no vector"),
    ],
)
def test_bad_vectors(tmp_path, text, message):
    (path := tmp_path / "vectors").write_text(text)
    with pytest.raises(UserError, match=message):
        read_vectors(path, {"a"}, cased=False)


def test_text_that_was_pasted_or_typed():
    assert Tokenizer()("Good\u00a0film.\u00a0Really") == Tokenizer()("Good film. Really")
    assert Tokenizer()("It isn\u2019t \u201cgood\u201d") == Tokenizer()('It isn\'t "good"') == "it is n't `` good ''"
    assert Tokenizer("spaces")("a\u00a0b") == "a\u00a0b"
    assert learn_labels(["pos", "pos", "Pos.", ".", "..."], "file") == [".", "...", "pos"]
    with pytest.raises(UserError, match="line 1: not a JSON object"):
        read('```json\n{"text": "a", "label": "b"}\n```')
