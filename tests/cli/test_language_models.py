import csv
import io
import json
import math
import re

import pytest

import cas_lstm_plugins


def test_evaluate_counts_every_token_once(casctl, lm_run, corpus):
    path = corpus["test"][1]
    stored = json.loads(casctl("evaluate", lm_run, "--json").out)
    given = json.loads(casctl("evaluate", lm_run, "--input", path, "--batch-size", "1", "--json").out)
    assert stored["tokens"] == given["tokens"] == len(path.read_text(encoding="utf-8").split()) + 40
    assert stored["perplexity"] == pytest.approx(given["perplexity"], rel=1e-5)
    rows = [line.split("\t") for line in casctl("score", lm_run, "--input", path).out.splitlines()]
    assert math.exp(-sum(float(row[0]) for row in rows) / stored["tokens"]) == pytest.approx(stored["perplexity"])
    assert "per word" in casctl("evaluate", lm_run).out


def test_the_surprisal_table(casctl, lm_run):
    result = casctl("score", lm_run, "--per-token", stdin=b"the Xylophon\n\n")
    rows = list(csv.DictReader(io.StringIO(result.out), delimiter="\t"))
    expected = [("1", "1", "the"), ("1", "2", "<unk>"), ("1", "3", "</s>"), ("2", "1", "</s>")]
    assert [(row["line"], row["position"], row["token"]) for row in rows] == expected
    assert "Line 1" in result.err and "'Xylophon'" in result.err
    line = json.loads(casctl("score", lm_run, "--json", stdin=b"the Xylophon").out)
    assert sum(float(row["surprisal_bits"]) for row in rows[:3]) == pytest.approx(-line["log_prob"] / math.log(2))
    assert casctl("score", lm_run).out == ""


def test_generate_takes_prompts_from_anywhere(casctl, lm_run, tmp_path):
    expected = cas_lstm_plugins.load(lm_run).generate(["I", "the"], seed=3, samples=2)
    (tmp_path / "prompts").write_text("I\nthe\n")
    for words, stdin in [
        (["--prompt", "I", "--prompt", "the"], b""),
        (["--input", tmp_path / "prompts"], b""),
        ([], b"I\nthe\n"),
    ]:
        assert casctl("generate", lm_run, "--seed", 3, "-n", 2, *words, stdin=stdin).out.splitlines() == expected
    assert len(casctl("generate", lm_run, "-n", 3).out.splitlines()) == 3


def test_a_context_free_task_from_sampling_to_the_difference(casctl, tmp_path):
    sizes = ["--train-size", 45, "--valid-size", 20, "--test-size", 3, "--lengths", 4, 9, "--test-lengths", 3, 11]
    data, run = tmp_path / "data", tmp_path / "run"
    assert json.loads(casctl("preprocess", "cfl", "marked-reversal", *sizes, "--out", data, "--json").out)["cfl"]
    casctl("train", data, "--arch", "stack_transformer_lm_cfl", "--out", run, "--max-updates", 3)
    casctl("export", run, "--out", tmp_path / "model")
    figures = json.loads(casctl("evaluate", tmp_path / "model", "--data", data, "--json").out)
    # Each of the 5 lengths 2k + 1 has 2^k strings, all equally likely.
    lengths = [3, 5, 7, 9, 11]
    bound = sum(math.log(5) + length // 2 * math.log(2) for length in lengths) / sum(n + 1 for n in lengths)
    assert figures["cross_entropy_difference"] == pytest.approx(math.log(figures["perplexity"]) - bound)
    assert [(row["length"], row["strings"]) for row in figures["by_length"]] == [(n, 3) for n in lengths]
    nats = sum(row["cross_entropy_difference"] * (row["length"] + 1) - math.log(5) for row in figures["by_length"])
    assert nats / sum(n + 1 for n in lengths) == pytest.approx(figures["cross_entropy_difference"])
    assert "Cross-entropy difference" in casctl("evaluate", run, "--split", "valid").out
    assert "line 2" in casctl("evaluate", run, "--input", "-", stdin=b"0#0\n0#1\n", status=1).err
    assert "'2'" in casctl("score", run, stdin=b"012\n", status=1).err


def test_a_run_stops_at_the_first_validation_that_is_close_enough_to_the_bound(casctl, tmp_path):
    sizes = ["--train-size", 100, "--valid-size", 20, "--test-size", 1, "--lengths", 3, 7, "--test-lengths", 3, 7]
    data, run = tmp_path / "data", tmp_path / "run"
    casctl("preprocess", "cfl", "marked-reversal", *sizes, "--out", data)
    train = ["train", data, "--arch", "stack_rnn_lm_rns", "--out", run, "--", "--stack", "none", "--lr", 0.05]

    def logged():
        log = (run / "train.log").read_text(encoding="utf-8")
        return [float(nats) for nats in re.findall(r"cross-entropy difference: (\S+) nats", log)]

    for part in (["--max-valid-steps", 1], ["--valid-subset", "test"], ["--disable-validation"]):
        assert "all of the split 'valid'" in casctl(*train, "--stop-within", 0.3, *part, status=1).err
    assert "Stopped by --stop-within 0.3." in casctl(*train, "--stop-within", 0.3).err
    *earlier, last = logged()
    assert min(earlier) > 0.3 >= last
    figures = json.loads(casctl("evaluate", run, "--split", "valid", "--json").out)
    assert figures["cross_entropy_difference"] == pytest.approx(last, abs=1e-4)

    assert "Nothing to do" in casctl(*train).err
    casctl(*train, "--stop-within", last - 0.01)
    assert logged()[-1] <= last - 0.01


def test_a_grammar_file_travels_with_its_model(casctl, tmp_path):
    grammar, data, run, model = (tmp_path / name for name in ("secret.pcfg", "data", "run", "model"))
    grammar.write_text("S -> '<s>' S '</s>' [0.3] | '<unk>' S 'größer' [0.3] | [0.4]  # secret", encoding="utf-8")
    sizes = ["--train-size", 20, "--valid-size", 10, "--test-size", 3, "--lengths", 1, 4]
    made = casctl("preprocess", "cfl", grammar, *sizes, "--out", data)
    assert "--test-lengths 1 6" in made.out and "unknown" not in made.err
    grammar.unlink()
    casctl("train", data, "--arch", "stack_rnn_lm_cfl", "--out", run, "--max-updates", 1, "--", "--stack", "none")
    casctl("export", run, "--share", "--out", model)
    assert not any(b"secret" in path.read_bytes() for path in model.iterdir())

    # Each of the 3 lengths 2k has 2^k strings, all equally likely.
    bound = sum(math.log(3) + k * math.log(2) for k in (1, 2, 3)) / (3 + 5 + 7)
    for words in ([run], [model, "--input", data / "text/test.txt"]):
        figures = json.loads(casctl("evaluate", *words, "--json").out)
        assert figures["lower_bound"] == pytest.approx(bound)
        assert figures["cross_entropy_difference"] > 0
        assert [row["length"] for row in figures["by_length"]] == [2, 4, 6]


def test_bytes_are_taken_as_they_are(casctl, tmp_path):
    content = b"caf\xe9  \r\n\x00\xff\n\n" * 30
    (text := tmp_path / "text").write_bytes(content)
    casctl("preprocess", "lm", "--train", text, "--valid", text, "--unit", "byte", "--out", tmp_path / "data")
    casctl(
        "train", tmp_path / "data", "--arch", "stack_transformer_lm_tiny", "--out", tmp_path / "run", "--max-updates", 1
    )
    figures = json.loads(casctl("evaluate", tmp_path / "run", "--json").out)
    assert figures["tokens"] == len(content) and figures["bits_per_char"] == pytest.approx(
        math.log2(figures["perplexity"])
    )
    assert json.loads(casctl("score", tmp_path / "run", "--json", stdin=b"\xff").out)["pieces"] == ["<0xFF>", "</s>"]
    casctl("generate", tmp_path / "run", "--max-tokens", 50, "--seed", 1, "--output", tmp_path / "out")
    assert (tmp_path / "out").read_bytes().decode().count("\n") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["translate", "LM"], "casctl generate"),
        (["generate", "MT"], "casctl translate"),
        (["translate", "MT", "--length-limit", "9"], "no length limit"),
        (["score", "MT"], "--reference"),
        (["score", "MT", "--per-token"], "--per-token is not for translation"),
        (["evaluate", "LM", "--beam", "3"], "--beam is not for language models"),
        (["evaluate", "LM", "--data", "DATA"], "matching data"),
        (["evaluate", "LM", "--input", "-"], "empty"),
        (["evaluate", "LM", "MT"], "ensemble"),
        (["generate", "LM", "--top-p", "0"], "top_p"),
        (["train", "DATA", "--arch", "stack_transformer_lm_tiny", "--out", "OUT"], "is for translation"),
        (["preprocess", "cfl", "dyk", "--out", "OUT"], "dyck"),
        (["preprocess", "cfl", "dyck", "--lengths", "5", "5", "--out", "OUT"], "--lengths 5 5"),
    ],
)
def test_refusals(casctl, lm_run, raw_run, data, tmp_path, words, message):
    places = {"LM": lm_run, "MT": raw_run, "DATA": data, "OUT": tmp_path / "out"}
    assert message in casctl(*(places.get(word, word) for word in words), status=1).err
    assert not any(tmp_path.iterdir())
