"""A model that was trained on a stream starts a line on its own as if another had just ended."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path
from statistics import fmean

import pytest
import torch

import cas_lstm_plugins
from cas_lstm_plugins.environment import user_dir
from cas_lstm_plugins.experiments import evaluations
from cas_lstm_plugins.inference.building import is_trained_on_a_stream
from cas_lstm_plugins.storage.run_folder import EVALUATIONS
from cas_lstm_plugins.text.vocabularies.subwords import EOS


@pytest.fixture(scope="module")
def lines(corpus):
    return corpus["valid"][1].read_text(encoding="utf-8").splitlines()


@pytest.fixture(scope="module")
def model(stream_run):
    return cas_lstm_plugins.load(stream_run)


def first_word_bits(scored):
    return fmean(line.surprisals[0] for line in scored)


def test_a_first_word_costs_what_it_does_in_a_stream(model, lines):
    in_a_stream = first_word_bits(model.score(lines, continuous=True)[1:])
    from_zeros = first_word_bits(model.score([line], continuous=True)[0] for line in lines[1:])
    assert first_word_bits(model.score(lines[1:])) == pytest.approx(in_a_stream, abs=0.1)
    assert from_zeros > in_a_stream + 0.5


def test_an_export_starts_alike_and_leaves_the_random_numbers_alone(casctl, model, stream_run, lines, tmp_path):
    casctl("export", stream_run, "--out", tmp_path / "model")
    before = torch.get_rng_state()
    exported = cas_lstm_plugins.load(tmp_path / "model")
    assert torch.get_rng_state().equal(before)
    assert exported.score(lines) == model.score(lines)


def test_samples_and_vectors_start_where_scores_do(model, lines):
    decoder = model.models[0].decoder
    words = sorted({word for line in lines for word in line.split()})
    likeliest = min(model.score(words), key=lambda line: line.surprisals[0])
    assert model.generate(temperature=0)[0].split()[0] == likeliest.text

    tokens = torch.tensor([[EOS, *model.stream(lines[:1])[:-1]]])
    features = decoder(tokens, memory=decoder.new_line(1))
    [lower], [upper] = (model.embed(lines[:1], pool="word", layer=layer) for layer in (1, 2))
    torch.testing.assert_close(lower + upper, features[0, 1:], atol=1e-4, rtol=0)


def test_only_models_of_streams_start_so():
    assert is_trained_on_a_stream("mogrifier_lm_ptb") and is_trained_on_a_stream("stack_rnn_lm_stream")
    assert not is_trained_on_a_stream("mogrifier_reverse_copy") and not is_trained_on_a_stream("stack_rnn_lm")
    assert not is_trained_on_a_stream("mogrifier_lm_ptb", fairseq_task="cas_sentence_lm")


def test_a_mogrifier_that_fairseq_trained_on_lines_starts_from_zeros_as_an_export_too(casctl, lm_data, lines, tmp_path):
    run, export = tmp_path / "run", tmp_path / "model"
    program = [Path(sysconfig.get_path("scripts")) / "fairseq-train", lm_data, "--user-dir", user_dir(), "--cpu"]
    flags = "--task cas_sentence_lm --arch mogrifier_lm_tiny --optimizer adam --max-tokens 400 --max-update 1"
    subprocess.run([*program, *flags.split(), "--num-workers", "0", "--save-dir", run], check=True)
    casctl("export", run, "--out", export)
    exported = cas_lstm_plugins.load(export)
    assert not exported.models[0].decoder.starts_warm
    assert exported.score(lines) == cas_lstm_plugins.load(run).score(lines)


def test_results_from_the_zero_state_are_measured_again(casctl, stream_run, lines, tmp_path):
    run = shutil.copytree(stream_run, tmp_path / "run")
    (tmp_path / "pairs.tsv").write_text(f"good\tbad\n{lines[0]}\t{lines[1]}\n")
    commands = {
        "stream": ["evaluate", run],
        "lines": ["evaluate", run, "--each-line"],
        "pairs": ["syntax", run, tmp_path / "pairs.tsv"],
    }
    for name, words in commands.items():
        casctl(*words, "--save", name)
        path = run / EVALUATIONS / f"{name}.json"
        saved = json.loads(path.read_text())
        saved["figures"].pop("warm_start", None)  # as 0.1.0 wrote it
        path.write_text(json.dumps(saved))
        assert (evaluations.read(run, name) is not None) == (name == "stream")
        casctl(*words, "--save", name)
        assert evaluations.read(run, name)
