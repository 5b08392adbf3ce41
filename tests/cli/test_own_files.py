"""Text as a newcomer has it: one file, or a spreadsheet."""

import json

import pytest


@pytest.mark.parametrize(("task", "sides"), [("translation", slice(2)), ("lm", slice(1, 2))])
def test_the_end_of_the_training_text_is_split_off(casctl, corpus, tmp_path, task, sides):
    words = ["preprocess", task, "--train", *corpus["valid"][sides], "--out", tmp_path / "data"]
    for more, message in (
        ([], "split some off"),
        (["--valid-size", 40], "fewer rows than the 40"),
        (["--valid-size", 20, "--test-size", 20], "nothing to train on"),
        (["--valid-size", 2, "--valid", *corpus["test"][sides]], "not both"),
    ):
        assert message in casctl(*words, *more, status=1).err
    casctl(*words, "--valid-size", 0.1, "--test-size", 3)
    lines, ending = corpus["valid"][1].read_text().splitlines(), "txt" if task == "lm" else "en"
    assert json.loads((tmp_path / "data/manifest.json").read_text())["splits"]["train"]["kept"] == 33
    for split, expected in (("valid", lines[33:37]), ("test", lines[37:])):
        assert (tmp_path / f"data/text/{split}.{ending}").read_text().splitlines() == expected


def test_a_spreadsheet_is_not_parallel_text(casctl, tmp_path):
    (table := tmp_path / "pairs.csv").write_text("German,English\nJa.,Yes.\n")
    for files, message in (([table], "--train takes two files"), ([table, table], "is a table")):
        assert message in casctl("preprocess", "translation", "--train", *files, "--out", tmp_path / "a", status=1).err
