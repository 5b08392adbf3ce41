import csv
import itertools
import json
import math
import re
import shutil
import unicodedata

import pytest
import sacrebleu
import torch

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.corpora import verb_final
from cas_lstm_plugins.models.weights import read_checkpoint, read_weights
from cas_lstm_plugins.text.files.segments import read_pairs
from cas_lstm_plugins.text.vocabularies.subwords import EOS
from cas_lstm_plugins.training.export import export


@pytest.fixture(scope="module")
def model(run):
    return cas_lstm_plugins.load(run, device=torch.device("cpu"))


@pytest.fixture(scope="module")
def sides(corpus):
    return [list(side) for side in zip(*read_pairs(*corpus["test"]), strict=True)]


@pytest.fixture(params=["trained", "raw", "ensemble"])
def any_model(request, run, raw_run):
    return cas_lstm_plugins.load(*{"trained": [run], "raw": [raw_run], "ensemble": [run, raw_run]}[request.param])


def test_it_has_learnt_to_translate_unseen_sentences(model, sides):
    assert sum(ours == theirs for ours, theirs in zip(model.translate(sides[0]), sides[1], strict=True)) >= 32


def test_a_result_does_not_depend_on_its_neighbours(any_model, sides):
    lines = [*sides[0][:6], "Hund", "", f"{sides[0][6]} {sides[0][7]}"]
    together = any_model.translate(lines)
    assert together == any_model.translate(lines[::-1], batch_size=1)[::-1]
    assert [bool(line) for line in together] == [bool(line) for line in lines]
    assert not re.search("▁|<unk>|<s>|⁇", "".join(together))


@pytest.mark.parametrize("penalty", [0, 1.3])
def test_rescoring_gives_the_beam_score(any_model, sides, penalty):
    lines = sides[0][:5]
    found = any_model.nbest(lines, 4, length_penalty=penalty)
    assert [hypotheses[0].text for hypotheses in found] == any_model.translate(lines, length_penalty=penalty)
    for line, hypotheses in zip(lines, found, strict=True):
        scores = [hypothesis.score for hypothesis in hypotheses]
        again = any_model.score([line] * 4, [hypothesis.text for hypothesis in hypotheses], length_penalty=penalty)
        assert (
            scores == sorted(scores, reverse=True) == pytest.approx([pair.score for pair in again], rel=1e-4, abs=1e-4)
        )


def test_an_ensemble_averages_probabilities(run, raw_run):
    members = [cas_lstm_plugins.load(*runs).score(["Hund"], [""])[0] for runs in ([run], [raw_run], [run, raw_run])]
    first, second, both = (math.exp(member.log_prob) for member in members)
    assert both == pytest.approx((first + second) / 2, rel=1e-4)


def test_blank_lines_empty_input_and_decomposed_accents(model, sides):
    assert model.translate([]) == []
    assert model.translate(["", " \t"]) == ["", " \t"]
    assert model.translate(unicodedata.normalize("NFD", line) for line in sides[0]) == model.translate(sides[0])


def test_a_line_is_translated_sentence_by_sentence(model, sides, caplog):
    for count in (2, len(sides[0])):
        assert model.translate(["", " ".join(sides[0][:count])]) == ["", " ".join(model.translate(sides[0][:count]))]
    assert not caplog.text
    model.translate([" ".join(sides[0][:4])], sentence_ends="")
    assert "Line 1 is longer than any training sentence" in caplog.text


def test_capitals_and_markup_change_nothing_else(model, sides):
    lines, ordinary = sides[0][:10], model.translate(sides[0][:10])
    assert model.translate(map(str.upper, lines)) == list(map(str.upper, ordinary))
    assert model.translate(map(str.title, lines)) == ordinary
    assert model.translate(f"  - **{line}** 😀" for line in lines) == [f"  - **{line}** 😀" for line in ordinary]


def test_the_command_keeps_a_documents_shape(casctl, run, model, sides, tmp_path):
    source, [target] = sides[0][0], model.translate(sides[0][:1])
    for name, document in {
        "film.srt": "1\n00:00:01,000 --> 00:00:02,000\n<i>{}</i>\n\n",
        "film.vtt": "WEBVTT\n\nNOTE Hund\n\nintro\n00:01.000 --> 00:02.000 align:start\n{}\n",
        "page.md": "| {0} | 3 |\n|---|---|\n\n    der Hund\n\n1. {0}\n",
    }.items():
        (tmp_path / name).write_text(document.format(source), encoding="utf-8")
        assert casctl("translate", run, "--input", tmp_path / name).out == document.format(target)
    rows = casctl("translate", run, "--nbest", 1, stdin=f"\t{source}".encode()).out
    assert rows.rstrip("\n").split("\t")[2:] == [f" {target}"]


def test_every_reference_counts(casctl, run, corpus, sides, tmp_path):
    source, reference = corpus["test"]
    other = [line.replace("the", "a") for line in sides[1]]
    (tmp_path / "other.en").write_text("\n".join(other), encoding="utf-8")
    with (tmp_path / "all.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("de", "first", "second"), *zip(sides[0], other, sides[1], strict=True)])
    files = ["--input", source, "--reference", tmp_path / "other.en", "--reference", reference]
    columns = ["-i", tmp_path / "all.csv", "--text-column", "de", "--reference-column", 2, "--reference-column", 3]
    for words in (files, columns):
        metrics = json.loads(casctl("evaluate", run, *words, "--json", "--output", tmp_path / "out").out)
        translations = (tmp_path / "out").read_text(encoding="utf-8").splitlines()
        assert metrics["bleu"] == sacrebleu.corpus_bleu(translations, [other, sides[1]]).score
        assert metrics["bleu"] > sacrebleu.corpus_bleu(translations, [other]).score
        assert metrics["signature"].startswith("nrefs:2")
    assert "a line for every source" in casctl("evaluate", run, *files, "--reference", corpus["train"][1], status=1).err


def test_a_missing_reference_is_no_translation(casctl, run, sides, tmp_path):
    def bleu(*rows):
        (tmp_path / "test.tsv").write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
        columns = ["--text-column", "de", "--reference-column", "en"]
        done = casctl("evaluate", run, "--input", tmp_path / "test.tsv", *columns, "--json")
        return json.loads(done.out)["bleu"], "no reference" in done.err

    rows = [("de", "en"), *zip(sides[0][:9], sides[1], strict=False)]
    assert bleu(*rows, (sides[0][9], "NA")) == (bleu(*rows)[0], True)


def test_evaluation_repeats_an_overlap_and_finds_slipped_references(casctl, fit, corpus, write_pairs, tmp_path):
    pairs = list(itertools.islice(verb_final.sentence_pairs(), 300))
    files = write_pairs(tmp_path / "seen", pairs)
    casctl(
        "preprocess",
        "translation",
        "--train",
        *files,
        "--valid",
        *corpus["valid"],
        "--test",
        *files,
        "--out",
        tmp_path / "data",
    )
    fit(tmp_path / "run", data=tmp_path / "data", max_updates=1)
    assert "'test' split overlaps" in casctl("evaluate", tmp_path / "run", "--beam", 1).err
    sources, targets = zip(*pairs, strict=True)
    source, reference = write_pairs(tmp_path / "slipped", zip(sources[:-1], targets[:99] + targets[100:], strict=True))
    warnings = casctl("evaluate", tmp_path / "run", "-i", source, "--reference", reference, "--beam", 1).err
    assert "reference 1" in warnings and "overlaps" not in warnings


def test_unseen_characters_are_reported_without_a_flood(model, caplog):
    assert all(model.translate(["der Ж Hund"] * 9))
    assert caplog.text.count("'Ж'") == 5 and "4 more lines has characters" in caplog.text


def test_each_sentence_has_its_own_output_limit(run, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "run")
    checkpoint = read_checkpoint(run / "checkpoint_best.pt")
    bias = checkpoint["model"]["decoder.output_bias"] = torch.zeros_like(checkpoint["model"]["decoder.output_bias"])
    bias[cas_lstm_plugins.load(run)._subwords.pieces.index("▁dog")] = 100
    bias[EOS] = -100  # or the beam's other hypotheses might all end early
    torch.save(checkpoint, copy / "checkpoint_best.pt")
    outputs = cas_lstm_plugins.load(copy).translate(["Hund", "Hund " * 80])
    assert [output.split() for output in outputs] == [["dog"] * 13, ["dog"] * 250]
    assert "Line 1 reached the output limit" in caplog.text


def test_an_export_has_no_pickle_and_gives_the_same_results(run, model, sides, tmp_path):
    export(run, tmp_path / "a")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert {path.suffix for path in moved.iterdir()} == {".json", ".safetensors", ".model", ".txt"}
    assert cas_lstm_plugins.load(moved).nbest(sides[0], 2) == model.nbest(sides[0], 2)


def test_averaging(run, tmp_path):
    export(run, tmp_path / "model", average=3, even_if_worse=True)
    last = [read_weights(run / f"checkpoint{epoch}.pt") for epoch in (10, 11, 12)]
    expected = {name: torch.stack([weights[name] for weights in last]).mean(0) for name in last[0]}
    torch.testing.assert_close(read_weights(tmp_path / "model/model.safetensors"), expected)
    with pytest.raises(UserError, match="too few"):
        export(run, tmp_path / "more", average=50)


def test_loading_leaves_the_random_state_alone(run):
    before = torch.get_rng_state()
    cas_lstm_plugins.load(run)
    assert torch.equal(torch.get_rng_state(), before)


def test_unsafe_or_damaged_checkpoints_are_refused(run, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    copy = shutil.copytree(run, tmp_path / "run")
    torch.save({"model": Touch()}, copy / "checkpoint_best.pt")
    with pytest.raises(UserError, match="could run code"):
        cas_lstm_plugins.load(copy)
    assert not (tmp_path / "ran").exists()
    (copy / "checkpoint_best.pt").write_bytes((run / "checkpoint_best.pt").read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        cas_lstm_plugins.load(copy)
    assert cas_lstm_plugins.load(copy, checkpoint="last").translate(["der Hund"])[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.translate("one string"), "list of sentences"),
        (lambda model: model.translate(["a", float("nan")]), "Line 2 is not text"),
        (lambda model: model.nbest(["a"], 3, beam=2), "not 3"),
        (lambda model: model.translate(["a"], beam=1500), "wider than the vocabulary"),
        (lambda model: model.nbest(["a"], 10**9), "up to the limit"),
        (lambda model: model.nbest(["a"], 10**9, sample=True), "up to the limit"),
        (lambda model: model.translate(["a"], batch_size=0), "at least 1"),
        (lambda model: model.translate(["a"], beams=3), "Did you mean 'beam'"),
        (lambda model: model.translate(["a"], beam="3"), "of the type int"),
        (lambda model: model.score(["a", "b"], ["a"]), "2 sources but 1"),
        (lambda model: model.score(["Hund " * 2000], ["a"]), "Line 1 has 2000"),
    ],
)
def test_bad_calls(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)
