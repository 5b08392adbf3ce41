"""A count that would exhaust time or memory is refused before any work."""

import numpy as np
import pytest

from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.lm.preprocess_cfl import CFLOptions
from cas_lstm_plugins.families.reverse_copy import ReverseCopyOptions

COMMANDS = {
    "preprocess cfl dyck": ["--train-size", "--valid-size", "--test-size"],
    "preprocess reverse-copy": ["--length", "--vocab-size", "--train-size", "--valid-size", "--test-size"],
    "sweep DATA --arch cas_lstm_tiny --search lr=log:0.1:1": ["--trials", "--seeds", "--jobs", "--global-batch"],
    "train DATA --arch cas_lstm_tiny": ["--processes", "--nnodes"],
}


@pytest.mark.parametrize(("command", "option"), [(words, one) for words, own in COMMANDS.items() for one in own])
def test_a_huge_count_is_refused_with_its_limit(casctl, data, tmp_path, command, option):
    words = [data if word == "DATA" else word for word in command.split()]
    refusal = casctl(*words, "--out", tmp_path / "out", option, 10**9, status=1).err
    assert f"{option} is 1,000,000,000" in refusal and "limit" in refusal
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", ["generate -n", "generate --max-tokens", "translate --beam", "translate --nbest"])
def test_a_huge_search_is_refused_before_a_model_is_opened(casctl, words):
    command, option = words.split()
    assert "1,000,000,000, and must be" in casctl(command, "absent", option, 10**9, status=1).err


def test_python_meets_the_same_limits():
    with pytest.raises(UserError, match="--train-size"):
        CFLOptions(train_size=10**9)
    with pytest.raises(UserError, match="limit of 100,000"):
        ReverseCopyOptions(length=10_000, train_size=100_001)


def test_one_long_word_cannot_swell_the_file_of_vectors(casctl, stream_run, tmp_path):
    command = ["embed", stream_run, "-o", tmp_path / "out.npz", "--pool"]
    text = f"the dog\nthe {'ß' * 2000}\n".encode()
    assert "line 2: has a word of 2,000 characters" in casctl(*command, "word", stdin=text, status=1).err
    casctl(*command, "mean", stdin=text)
    casctl(*command, "word", stdin=f"the {'ß' * 256}\n".encode())
    assert np.load(tmp_path / "out.npz")["word"].tolist() == ["the", "ß" * 256]
