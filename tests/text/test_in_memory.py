"""Text that is given in Python reads as its file would."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.files.in_memory import labelled_file, pair_files, text_file
from cas_lstm_plugins.text.files.pairs import PairFile
from cas_lstm_plugins.text.files.segments import TextLayout, read_pairs, read_segments
from cas_lstm_plugins.text.labelled.columns import ColumnSpec
from cas_lstm_plugins.text.labelled.examples import read_labelled
from cas_lstm_plugins.text.vocabularies.units import read_lm_lines

GERMAN = ["Ein Bär, der läuft.", 'Er sagt "nein".', "NA", "Zwei Hunde."]
ENGLISH = ["A bear that runs.", 'He says "no".', "None", "Two dogs."]
PAIRS = list(zip(GERMAN, ENGLISH, strict=True))


@pytest.mark.parametrize(
    "form",
    [list, tuple, iter, np.array, pd.Series, pa.array, lambda own: pd.DataFrame({"body": own}), lambda own: {"a": own}],
)
@pytest.mark.parametrize("lines", [GERMAN, ["id,text", "1,a", "2,b"], ['{"a": 1}', ""], ["é" * 70_000, "PK\x03\x04"]])
def test_each_item_is_a_line_whatever_it_looks_like(form, lines):
    assert list(read_segments(text_file(form(lines), "train"), "cp1252")) == lines
    assert list(read_lm_lines(text_file(form(lines), "train"), "byte")) == lines


def test_line_ends_go_and_missing_cells_are_blank():
    given = pd.Series(["one\r\n", None, "two\nlines", np.nan, pd.NA], dtype=object)
    assert list(read_segments(text_file(given, "train"))) == ["one", "", "two lines", "", ""]


def test_a_column_is_chosen_by_name():
    table = text_file(pd.DataFrame({"id": [1, 2, 3, 4], "de": GERMAN}), "train")
    assert list(read_segments(table, layout=TextLayout("de"))) == GERMAN
    with pytest.raises(UserError, match="<train> is a table"):
        list(read_segments(table))


@pytest.mark.parametrize(
    "given",
    [
        (GERMAN, ENGLISH),
        [GERMAN, ENGLISH],
        (pd.Series(GERMAN), np.array(ENGLISH)),
        PAIRS,
        tuple(PAIRS),
        np.array(PAIRS),
        pd.DataFrame(PAIRS),
        pd.DataFrame({"id": range(4), "de": GERMAN, "en": ENGLISH}),
        pa.table({"target": ENGLISH, "source": GERMAN}),
        [{"translation": {"de": german, "en": english}} for german, english in PAIRS],
    ],
)
def test_forms_of_pairs(given):
    files = pair_files(given, "train")
    assert list(read_pairs(*files) if isinstance(files, tuple) else PairFile(files).read()) == PAIRS


@pytest.mark.parametrize("texts", [[GERMAN], [GERMAN, ENGLISH]])
def test_forms_of_examples(texts):
    labels = np.array([0, 1, 1, 0])
    rows = list(zip(*texts, labels, strict=True))
    frame = pd.DataFrame(rows, columns=["premise", "hypothesis", "label"] if len(texts) == 2 else ["text", "label"])
    for given in (rows, (*texts, labels), (list(zip(*texts, strict=True)), labels), frame, frame.to_dict("records")):
        examples = read_labelled(labelled_file(given, "train"), ColumnSpec()).examples
        assert [(*example.texts, int(example.label)) for example in examples] == rows


@pytest.mark.parametrize(
    ("convert", "given", "message"),
    [
        (text_file, "one\ntwo", "one string"),
        (text_file, ["one", 2], "train: Line 2 is not text"),
        (text_file, [__file__], "list of files"),
        (text_file, 3, "not a int"),
        (pair_files, [("a", "b"), ("c", "d", "e"), ("f", "g"), ("h", "i")], "row 2 has 3 cells"),
        (pair_files, [("a", "b", "c")] * 4, "has 3 columns"),
        (labelled_file, (GERMAN, [0, 1]), "have 4 and 2 rows"),
    ],
)
def test_refusals(convert, given, message):
    with pytest.raises(UserError, match=message):
        convert(given, "train")


def test_a_column_of_class_labels_gives_their_names_in_any_format():
    class Labels(list):
        features = SimpleNamespace(int2str=None, names=["neg", "pos"])

    for labels in ([1, 0], torch.tensor([1, 0])):
        path = labelled_file((["good", "bad"], Labels(labels)), "train")
        assert [json.loads(line)["label"] for line in path.table.splitlines()] == ["pos", "neg"]
