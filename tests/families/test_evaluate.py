"""`evaluate` on a loaded model, pickling, the key of a saved result, and other systems' output in `compare`."""

import inspect
import json
import pickle
import shutil

import pandas as pd
import pytest
import sacrebleu

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.families import FAMILIES, Runtime
from cas_lstm_plugins.families.classification.preprocess import preprocess_classification
from cas_lstm_plugins.families.translation.bleu import paired_bootstrap
from cas_lstm_plugins.records import to_json
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.text.files.reading import read_lines

TEXTS = [f"a {word} {thing}" for thing in ("film", "book", "play", "song") for word in ("good", "bad")]
LABELS = [1, 0] * 4


@pytest.fixture(scope="module")
def classifier_run(fit, once):
    def make(out):
        table = out.parent / "rows.csv"
        pd.DataFrame({"text": TEXTS * 5, "label": LABELS * 5}).to_csv(table, index=False)
        preprocess_classification({"train": table, "valid": table}, out.parent / "data")
        fit(out, data=out.parent / "data", arch="cas_classifier_tiny", max_updates=10)

    return once("good and bad", make)


@pytest.fixture(scope="module")
def pairs(run):
    return [list(read_lines(path)) for path in data_folder.text_paths(run, "test", ["de", "en"])]


@pytest.mark.parametrize(
    ("model", "words", "keywords"),
    [
        ("run", ["--beam", 2, "--lowercase"], {"beam": 2, "lowercase": True}),
        ("lm_run", ["--split", "valid"], {"split": "valid"}),
        ("stream_run", ["--mc-dropout", 2, "--mc-scale", 0.5], {"mc_dropout": 2, "mc_scale": 0.5}),
        ("classifier_run", [], {}),
    ],
)
def test_a_loaded_model_gives_the_commands_figures_without_loading_again(
    request, casctl, monkeypatch, model, words, keywords
):
    path = request.getfixturevalue(model)
    expected = json.loads(casctl("evaluate", path, *words, "--json").out)
    loaded = cas_lstm_plugins.load(path)
    monkeypatch.delattr(Runtime, "build")
    assert to_json(loaded.evaluate(**keywords)) == to_json(loaded.evaluate(**keywords)) == expected
    assert keywords.keys() <= inspect.signature(loaded.evaluate).parameters.keys()


def test_references_come_in_any_form(run, pairs, tmp_path):
    model = cas_lstm_plugins.load(run)
    sources, first = (side[:6] for side in pairs)
    written = model.translate(sources, beam=1, shape="lines")
    second = [f"{line} today" for line in written]
    frame = pd.DataFrame({"de": sources, "en": first, "other": second}, index=range(6, 0, -1))
    for name, lines in (("first", first), ("second", second)):
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")

    def chrf(*text, **keywords):
        return model.evaluate(*text, beam=1, output=tmp_path / "out", **keywords).chrf

    one = sacrebleu.corpus_chrf(written, [first]).score
    assert chrf(sources, first) == chrf(frame.de, frame.en) == chrf(iter(sources), str(tmp_path / "first")) == one
    assert list(read_lines(tmp_path / "out")) == written
    two = sacrebleu.corpus_chrf(written, [first, second]).score
    by_source = [list(row) for row in zip(first, second, strict=True)]
    for reference in ([first, second], by_source, pd.Series(by_source), [tmp_path / "first", frame.other]):
        assert chrf(input=sources, reference=reference) == two
    assert chrf(sources, [str(tmp_path / "first"), str(tmp_path / "second")]) == two
    assert chrf(frame, text_column="de", reference_column=["en", "other"]) == two
    assert chrf(sources[:1], [first[:1], second[:1]]) == sacrebleu.sentence_chrf(written[0], by_source[0]).score
    assert chrf(sources, pd.Series([None, *first[1:]])) == sacrebleu.corpus_chrf(written[1:], [first[1:]]).score


def test_labels_come_in_any_form(classifier_run):
    model = cas_lstm_plugins.load(classifier_run)
    labels = [1, *LABELS[:-1]]
    right = [row.label == str(label) for row, label in zip(model.classify(TEXTS), labels, strict=True)]
    frame = pd.DataFrame({"review": TEXTS, "stars": labels})
    results = [
        model.evaluate(TEXTS, labels),
        model.evaluate(frame.review, labels=frame.stars.astype(float)),
        model.evaluate(list(zip(TEXTS, labels, strict=True))),
        model.evaluate(frame, text_column="review", label_column="stars"),
    ]
    assert results[0].accuracy == 100 * sum(right) / len(right)
    assert results == results[:1] * 4


def test_the_perplexity_of_lines_is_that_of_their_scores(lm_run, pairs):
    model = cas_lstm_plugins.load(lm_run)
    scored = model.score(pairs[1][:5])
    metrics = model.evaluate(pd.Series(pairs[1][:5]))
    assert metrics.tokens * metrics.cross_entropy == pytest.approx(-sum(line.log_prob for line in scored))


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        ("run", {"bem": 2}, "Did you mean 'beam'"),
        ("run", {"beam": "2"}, "beam"),
        ("run", {"input": ["der Hund"]}, "needs a reference"),
        ("run", {"reference": ["the dog"]}, "Add --input"),
        ("run", {"input": ["der Hund", "die Katze"], "reference": ["the dog"]}, "<input> has 2 lines"),
        ("run", {"input": [], "reference": []}, "<input>"),
        ("lm_run", {"input": ["the dog"], "split": "test"}, "not both"),
        ("lm_run", {"input": []}, "is empty"),
        ("lm_run", {"dynamic": True}, "not for this model"),
        ("classifier_run", {"input": TEXTS, "labels": LABELS[1:]}, "8 and 7 rows"),
    ],
)
def test_mistakes_are_explained(request, model, keywords, message):
    with pytest.raises(UserError, match=message):
        cas_lstm_plugins.load(request.getfixturevalue(model)).evaluate(**keywords)


def use(model):
    if hasattr(model, "translate"):
        return model.nbest(["der Hund rennt. Die Katze auch."] * 20, 2), model.evaluate(["der Hund"], ["the dog"])
    if hasattr(model, "classify"):
        return model.classify(TEXTS), model.evaluate(TEXTS, LABELS)
    return model.generate(["the"], samples=20, max_tokens=5, seed=1), model.evaluate(["the dog runs"])


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["run", "stack_run", "lm_run", "stream_run", "classifier_run"])
def test_a_pickled_model_needs_no_folder(request, tmp_path, name, precision):
    path = request.getfixturevalue(name)
    model = cas_lstm_plugins.load(shutil.copytree(path, tmp_path / "run"), precision=precision)
    shutil.rmtree(tmp_path / "run")
    unused = pickle.loads(pickle.dumps(model))
    expected = use(cas_lstm_plugins.load(path, precision=precision))
    assert use(model) == use(unused) == use(pickle.loads(pickle.dumps(model))) == expected


def test_a_pickled_translator_starts_its_own_workers(run, tmp_path):
    model = cas_lstm_plugins.load(shutil.copytree(run, tmp_path / "run"), device="cpu,cpu")
    shutil.rmtree(tmp_path / "run")
    lines = ["der Hund rennt", "die Katze"]
    assert pickle.loads(pickle.dumps(model)).translate(lines) == cas_lstm_plugins.load(run).translate(lines)


def test_a_saved_result_is_reused_only_while_it_holds(casctl, run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    path = run / "evaluations" / "mine.json"

    def is_reused(*words, **method):
        saved = json.loads(path.read_bytes())
        saved["figures"]["bleu"] = -1
        saved["method"] = method or saved["method"]
        path.write_text(json.dumps(saved))
        return "bleu -1" in casctl("evaluate", run, "--save", "mine", *words).out

    casctl("evaluate", run, "--save", "mine")
    assert "precision" not in json.loads(path.read_bytes())["method"]
    assert is_reused("--batch-size", 3, "--beam", 5)
    assert is_reused(beam=5, length_penalty=1.0, each_line=False, seed=1, length_limit=None)  # with other tasks' keys
    assert not is_reused(beam=4)
    assert not is_reused("--precision", "int8")
    assert is_reused("--precision", "int8")
    assert not is_reused()


def test_every_option_of_the_command_belongs_to_a_family():
    from casctl.commands import evaluate

    taken = {name for family in FAMILIES.values() for name in inspect.signature(family.options_type).parameters}
    offered = inspect.signature(evaluate.evaluate).parameters.keys() - {"context", *evaluate._OWN_PARAMETERS}
    assert offered == taken - {"labels"}


def test_compare_takes_another_systems_output(casctl, run, lm_run, pairs, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    references = pairs[1]
    theirs = [line if number % 3 else line[: len(line) // 2] for number, line in enumerate(references)]
    other = tmp_path / "other.txt"
    other.write_text("\r\n".join([*theirs, "", ""]), encoding="utf-16", newline="")
    metrics = json.loads(casctl("evaluate", run, "--output", tmp_path / "ours", "--json").out)
    ours = list(read_lines(tmp_path / "ours"))

    second = shutil.copytree(run, tmp_path / "second")
    comparison = json.loads(casctl("compare", run, second, "--against", other, "--json").out)
    their_bleu = sacrebleu.corpus_bleu(theirs, [references]).score
    assert [group["mean"] for group in comparison["groups"]] == [their_bleu, metrics["bleu"]]
    expected = paired_bootstrap(ours, theirs, references, metrics["signature"])
    assert [(test["difference"], test["p"]) for test in comparison["bootstrap"]] == [expected] * 2
    assert "gives +0.00 (p = 1.000)" in casctl("compare", tmp_path / "ours", "--against", run).out

    other.write_text("the dog\n")
    assert (
        f"has 1 lines and the 'test' split has {len(ours)}" in casctl("compare", run, "--against", other, status=1).err
    )
    assert "Both sides are files" in casctl("compare", tmp_path / "ours", "--against", other, status=1).err
    assert "a file among runs" in casctl("compare", run, "--against", second, other, status=1).err
    language_model = shutil.copytree(lm_run, tmp_path / "lm")
    assert "only runs can be compared" in casctl("compare", language_model, "--against", other, status=1).err
