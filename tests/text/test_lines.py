"""What a Python caller may give as lines or rows."""

from pathlib import Path

import numpy as np
import pyarrow
import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.files.lines import checked_lines, rows_of

TEXTS = ["warm", "cold", "mild"]


class Column:
    """Has only a length and items, as a data set's lazy column may."""

    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, index):
        return TEXTS[index]


def test_arrays_and_columns_give_a_line_for_each_row():
    arrays = [np.array(TEXTS), np.array(TEXTS)[:, None], pyarrow.chunked_array([TEXTS]), pyarrow.table({"a": TEXTS})]
    for given in [*arrays, Column(), iter(TEXTS)]:
        assert list(checked_lines(given)) == TEXTS


def test_a_data_frame_gives_its_rows_and_never_its_columns_names():
    frame = pytest.importorskip("pandas").DataFrame({"text": TEXTS, "other": ["a", None, "c"]}, index=[7, 3, 5])
    assert list(checked_lines(frame[["text"]])) == list(checked_lines(frame["text"])) == TEXTS
    assert next(rows_of(frame)) == ["warm", "a"]
    for given, line in [(frame, 1), (frame["other"], 2)]:
        with pytest.raises(UserError, match=f"Line {line} is not text"):
            list(checked_lines(given))


@pytest.mark.parametrize(
    "given", ["warm", np.array("warm"), b"", {"text": TEXTS}, [{"text": "warm"}], [b"warm"], Path("a.txt"), None]
)
def test_anything_else_is_refused(given):
    with pytest.raises(UserError):
        list(checked_lines(given))
