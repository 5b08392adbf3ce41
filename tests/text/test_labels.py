import csv

import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.text.labelled.labels import Example, check_classes, label_numbers, learn_labels


def check(labels):
    check_classes([Example(line, ("text",), label) for line, label in enumerate(labels, 1)], "file")


@pytest.fixture
def preprocess(casctl, tmp_path):
    def preprocess(labels, *words, status=0):
        with (tmp_path / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("text", "label"), *((f"row {n}", label) for n, label in enumerate(labels * 9))]
            )
        words = ("--train", tmp_path / "rows.csv", "--out", tmp_path / "data", *words)
        return casctl("preprocess", "classification", *words, status=status)

    return preprocess


@pytest.mark.parametrize(
    "labels",
    [
        ["sport", "news", "Sport; News"],
        ["a", "b", "a|b"],
        ["3", "17", "3,17"],
        ["['war']", "['love']", "['war', 'love']"],
        ["", "", "a#b", "b#a"],
        ["a", "b", "a b", "c", "b c"],
        ["a", "b", "a/b", "b/a"],
    ],
)
def test_several_labels_are_refused_with_the_line(labels):
    with pytest.raises(UserError, match=r"file, line 3: .*several labels.*--labels-as-classes"):
        check(labels)


@pytest.mark.parametrize("form", ["{:.1f}", "{:.3e}", "-{:.2f}"])
@pytest.mark.parametrize("point", ".,")
def test_scores_are_refused_as_a_regression(form, point):
    with pytest.raises(UserError, match=r"regression.*--labels-as-classes"):
        check([form.format(n / 5).replace(".", point) for n in range(1, 26)])


@pytest.mark.parametrize(
    "labels",
    [
        ["positive", "very positive", "negative", "very negative"],
        ["food#price", "food#quality", "drinks#price", "food"],
        ["science", "fiction", "science fiction"],
        ["C", "C#", "C++", "C/C++"],
        ["Arts, crafts", "Arts", "Sci/Tech"],
        [str(n / 2) for n in range(1, 11)],
        [f"{n}.0" for n in range(77)],
    ],
)
def test_classes_are_not_refused(labels):
    check(labels)


def test_an_option_takes_them_as_classes(preprocess, tmp_path):
    assert "several labels" in preprocess(["a", "b", "a;b"], status=1).err and not (tmp_path / "data").exists()
    assert "a;b" in preprocess(["a", "b", "a;b"], "--labels-as-classes").out


def test_a_stored_models_labels_stay_apart():
    labels = ["i", "\u0131"]
    assert label_numbers([Example(1, ("text",), label) for label in labels], labels, "file") == [0, 1]


def test_merged_spellings_are_named(preprocess):
    done = preprocess(["7.0", "7", "E", "e", "x", " x "])
    assert "'7.0' and '7'; 'E' and 'e'." in done.err and "Labels in train: 7 " in done.out


def test_whole_numbers_are_scores_only_if_few_rows_share_each():
    with pytest.raises(UserError, match="regression"):
        check([str(n % 49) for n in range(60)])
    check([str(n % 49) for n in range(600)])


def test_a_class_that_may_mean_no_label_is_named(caplog):
    assert learn_labels(["yes", "N/A", "no"] * 2, "file") == ["N/A", "no", "yes"]
    assert "has the class 'N/A'" in caplog.text
