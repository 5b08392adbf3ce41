import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time

import pytest

from cas_lstm_plugins.experiments import evaluations
from cas_lstm_plugins.experiments.sweep import Sweep, parse_models, run_sweep
from cas_lstm_plugins.families.lm import LMFamily
from cas_lstm_plugins.families.lm.preprocess import preprocess_lm
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.storage.manifest import RunManifest, SweepManifest, read_manifest
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training

MODELS = ["lstm=--mogrifier-rounds 0", "mogrifier"]
SEARCH = "lr=0.01,1e30"  # the second diverges


def words(data, out, *more):
    """The sweep's command. A later count replaces an earlier one, since casctl refuses a repeat."""
    models = [word for model in MODELS for word in ("--model", model)]
    more = ["--max-updates", 12, *more]
    for option in ("--max-updates", "--trials", "--seeds"):
        while more.count(option) > 1:
            del more[more.index(option) : more.index(option) + 2]
    return ["sweep", data, "--arch", "mogrifier_lm_tiny", "--out", out, *models, *more]


TUNING = ["--search", SEARCH, "--trials", 2, "--seeds", 2]


@pytest.fixture(scope="module")
def swept(lm_data, tmp_path_factory, forked_trainers):
    out = tmp_path_factory.mktemp("swept") / "words"
    sweep = Sweep(
        base=TrainConfig(data=lm_data, arch="mogrifier_lm_tiny", out=out, max_updates=12),
        models=parse_models(MODELS),
        seeds=2,
        search=[SEARCH],
        trials=2,
    )
    run_sweep(sweep, 2, "casctl sweep words", lambda message: None)
    return out


@pytest.fixture
def copy(swept, tmp_path):
    return shutil.copytree(swept, tmp_path / "results/words")


def test_each_model_gets_the_same_trials_and_fresh_seeds_with_its_best(swept):
    flags = {f"{run.parent.name}/{run.name}": read_manifest(run, RunManifest).flags for run in swept.glob("*/*")}
    sweep = read_manifest(swept, SweepManifest)
    for name in ("trial-1", "trial-2", "seed-1", "seed-2"):
        assert all(flags[f"lstm/{name}"][flag] == flags[f"mogrifier/{name}"][flag] for flag in ("--lr", "--seed"))
        diverged = flags[f"lstm/{name}"]["--lr"] == ["1e30"]
        assert (sweep.finished[f"lstm/{name}"].best is None) == diverged and (not diverged or "trial" in name)
    assert len({own["--seed"][0] for own in flags.values()}) == 4
    assert sweep.chosen == {"lstm": ["--lr", "0.01"], "mogrifier": ["--lr", "0.01"]}


@pytest.mark.usefixtures("forked_trainers")
def test_short_trials_choose_the_settings_but_are_not_reported_as_results(casctl, lm_data, tmp_path):
    out = tmp_path / "words"
    search = ["--search", "lr=0.01,1e-6", "--trials", 2, "--trial-updates", 4, "--seeds", 1]
    casctl("sweep", lm_data, "--arch", "mogrifier_lm_tiny", "--out", out, "--max-updates", 12, *search)
    sweep = read_manifest(out, SweepManifest)
    updates = {name: run.updates for name, run in sweep.finished.items()}
    assert updates == {"model/trial-1": 4, "model/trial-2": 4, "model/seed-1": 12}
    assert sweep.chosen == {"model": ["--lr", "0.01"]}

    casctl("evaluate", out, "--save", "test")
    report = casctl("report", out).out
    assert "2 trials of 4 updates" in report and "Chosen trial" not in report
    assert [run.name for run in out.glob("model/*") if evaluations.names_in(run)] == ["seed-1"]


def test_a_finished_sweep_trains_nothing_and_keeps_its_budget(casctl, lm_data, copy):
    done = casctl(*words(lm_data, copy, *TUNING))
    assert "Training" not in done.err and "--lr 0.01" in done.out
    [command] = {
        line.split(" --save-dir ")[1].split()[0]
        for line in casctl(*words(lm_data, copy, *TUNING, "--seeds", 3, "--dry-run")).out.splitlines()
        if "rounds 0" in line
    }
    assert command == str(copy / "lstm/seed-3")
    for more, changed in (
        (["--max-updates", 20], "max-updates"),
        (["--trials", 3], "trials"),
        (["--trial-updates", 3], "trial-updates"),
        (["--seeds", 1], "seeds"),
    ):
        assert f"differs in {changed}" in casctl(*words(lm_data, copy, *TUNING, *more), status=1).err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--model", "third=--cel cas"], "Did you mean '--cell'"),
        (["--model", "LSTM"], "not a new name"),
        (["--model", "../up"], "not a new name"),
        (["--trials", 2], "go together"),
        (["--trial-updates", 5], "Give --search too"),
        (["--search", SEARCH, "--trial-updates", 12], "must be below --max-updates"),
        (["--search", "mogrifier-rounds=1,2"], "both given and searched"),
        (["--", "--seed", 2], "Use --seeds"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(casctl, lm_data, tmp_path, more, message):
    assert message in casctl(*words(lm_data, tmp_path / "out", *more), status=1).err and not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's signals")
@pytest.mark.slow
def test_a_stopped_sweep_saves_and_resumes(casctl, pytestconfig, lm_data, tmp_path):
    root, run = pytestconfig.rootpath, tmp_path / "out/model/seed-1"
    own = [
        "sweep",
        lm_data,
        "--arch",
        "mogrifier_lm_tiny",
        "--out",
        tmp_path / "out",
        "--max-updates",
        300,
        "--seeds",
        1,
    ]
    environment = os.environ | {"PYTHONPATH": f"{root}:{root / 'cli'}"}
    with subprocess.Popen([sys.executable, "-m", "casctl", *map(str, own)], env=environment) as sweep:
        while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text()):
            assert sweep.poll() is None
            time.sleep(0.02)
        sweep.terminate()
        assert sweep.wait(120) == 128 + signal.SIGTERM
    assert 10 <= (stopped := run_folder.latest(run).updates) < 300
    assert "has not finished" in casctl("report", tmp_path).out
    assert json.loads(casctl(*own, "--json").out)["finished"]["model/seed-1"]["updates"] == 300
    assert [start.updates for start in read_manifest(run, RunManifest).starts] == [0, stopped]


def test_compare_gives_what_evaluate_does_in_every_format(casctl, copy):
    sides = [copy / "mogrifier", "--against", copy / "lstm/seed-1", copy / "lstm/seed-2"]
    result = json.loads(casctl("compare", *sides, "--json").out)
    for group, model in zip(result["groups"], ("lstm", "mogrifier"), strict=True):
        runs = [copy / model / f"seed-{seed}" for seed in (1, 2)]
        values = [json.loads(casctl("evaluate", run, "--json").out)["perplexity"] for run in runs]
        assert (group["values"], group["best"], group["updates"]) == (values, min(values), 12)
        assert group["standard_deviation"] == statistics.stdev(values) > 0 and group["tokens_per_second"] > 0
        assert group["parameters"] == read_manifest(runs[0], RunManifest).parameters
    low, high = result["confidence_interval"]
    assert low < result["difference"] == result["groups"][1]["mean"] - result["groups"][0]["mean"] < high
    assert [note[:13] for note in result["notes"]] == ["Too few seeds", "The models di"]
    smaller, larger = (group["parameters"] for group in result["groups"])
    assert f"has {larger / smaller - 1:.1%} more parameters" in result["notes"][1]
    for form, sign in (("table", "Perplexity, on test"), ("markdown", "--:|"), ("latex", r"\toprule")):
        out = casctl("compare", *sides, "--format", form).out
        assert sign in out and f"{abs(result['difference']):.2f}" in out and "Too few seeds" in out


@pytest.mark.parametrize(("parameters", "is_noted"), [(952, True), (1050, False), (1051, True)])
def test_sizes_are_noted_from_five_per_cent_apart(casctl, copy, parameters, is_noted):
    for path in copy.glob("*/seed-*/manifest.json"):
        size = 1000 if path.parent.parent.name == "lstm" else parameters
        path.write_text(json.dumps(json.loads(path.read_text()) | {"parameters": size}))
    assert ("The models differ in size" in casctl("report", copy).out) == is_noted


def test_compare_refuses_what_does_not_compare(casctl, copy):
    ours, theirs = copy / "mogrifier/seed-1", copy / "lstm/seed-1"
    casctl("evaluate", ours, "--save", "mine")
    casctl("evaluate", theirs, "--save", "mine", "--each-line")
    attempts = {
        "different options": [ours, "--against", theirs, "--evaluation", "mine"],
        "no evaluation 'other'": [ours, "--against", theirs, "--evaluation", "other"],
        "named twice": [ours, "--against", ours],
        "two groups": [ours, theirs],
        "several models": [copy, "--against", theirs],
        "no option --jsn": [ours, "--against", theirs, "--jsn"],
    }
    for message, arguments in attempts.items():
        assert message in casctl("compare", *arguments, status=1).err
    casctl("evaluate", theirs, "--save", "mine", "--split", "valid")
    refusal = casctl("compare", ours, "--against", theirs, "--evaluation", "mine", status=1).err
    assert "different test data" in refusal
    (ours / "text/test.txt").write_text("We say that the dog sees the cat.\n")
    assert "has been changed" in casctl("compare", ours, "--against", theirs, status=1).err


def test_translation_gets_a_bootstrap(casctl, run, raw_run, tmp_path):
    ours, theirs = (shutil.copytree(own, tmp_path / name) for own, name in ((run, "good"), (raw_run, "bad")))
    result = json.loads(casctl("compare", ours, f"--against={theirs}", "--json").out)
    [test] = result["bootstrap"]
    assert test["difference"] == pytest.approx(result["difference"]) and test["difference"] > 50 and test["p"] < 0.01
    assert result["confidence_interval"] is None and any("equally long" in note for note in result["notes"])


def test_a_saved_evaluation_lasts_as_long_as_its_weights_and_options(casctl, copy, monkeypatch):
    run, calls, evaluate = copy / "lstm/seed-1", [], LMFamily.evaluate
    monkeypatch.setattr(LMFamily, "evaluate", lambda *given: calls.append(1) or evaluate(*given))
    for options in ([], ["--batch-size", 3], ["--split", "valid"]):
        casctl("evaluate", run, "--save", "mine", *options)
    assert len(calls) == 2 and evaluations.read(run, "mine").figures["split"] == "valid"
    shutil.copy(copy / "lstm/seed-2/checkpoint_best.pt", run)
    assert evaluations.read(run, "mine") is None


def test_report_sets_published_figures_apart_and_marks_partial_data(casctl, copy, tmp_path):
    published = {"words": {"source": "A paper.", "figures": {"test": {"perplexity": {"lstm": 54.6}}}}}
    (tmp_path / "published.json").write_text(json.dumps(published))
    path = copy / "lstm/seed-1/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"partial": ["ptb: a sample"]}))
    shown = casctl("report", copy.parent, "--published", tmp_path / "published.json", "--title", "Words").out
    assert shown == (copy.parent / "results.md").read_text() and shown.startswith("# Words")
    assert "**PARTIAL DATA (ptb: a sample)" in shown and "not measured here: A paper." in shown
    [[table]] = [sweep["tables"] for sweep in json.loads((copy.parent / "results.json").read_text())["sweeps"]]
    lstm, mogrifier = table["groups"]
    assert lstm["published"] == 54.6 and "published" not in mogrifier and lstm["chosen_trial"] not in lstm["values"]
    assert f" {mogrifier['mean']:.2f} |" in shown and f"{mogrifier['difference']:+.2f}" in shown
    assert "holds no sweep" in casctl("report", copy / "lstm", status=1).err


@pytest.mark.parametrize("evaluated", ["lstm", "lstm/seed-1"])
def test_report_leaves_out_an_evaluation_that_some_runs_lack(casctl, copy, evaluated):
    casctl("evaluate", copy / evaluated, "--split", "valid", "--save", "mine")
    assert "Not every run has the evaluation 'mine', so it is left out." in casctl("report", copy).out
    [section] = json.loads((copy / "results.json").read_text())["sweeps"]
    assert len(section["tables"]) == 1


def test_report_says_which_published_figures_are_unknown(casctl, copy, tmp_path):
    figures = {"test": {"perplexity": {"lstm": 54.6, "mogrifier": None}}}
    (tmp_path / "published.json").write_text(json.dumps({"words": {"source": "A paper.", "figures": figures}}))
    shown = casctl("report", copy.parent, "--published", tmp_path / "published.json").out
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in shown.splitlines() if line.startswith("| ")]
    assert {row[0]: row[-1] for row in rows} == {"Model": "Published", "lstm": "54.6", "mogrifier": "unknown"}


def test_partial_text_marks_its_data_and_runs(casctl, tmp_path):
    casctl("download", "ptb", "--stand-in", "--head", 20, "--out", tmp_path / "text")
    preprocess_lm({split: tmp_path / f"text/{split}.txt" for split in ("train", "valid")}, tmp_path / "data")
    request = TrainConfig(data=tmp_path / "data", arch="mogrifier_lm_tiny", out=tmp_path / "run")
    assert plan_training(request).manifest.partial == [
        "ptb: a generated stand-in",
        "ptb: at most 20 lines of each file",
    ]


def test_deleted_trials_stay_finished_and_a_diverged_seed_is_named(casctl, lm_data, copy):
    for trial in copy.glob("*/trial-*"):
        shutil.rmtree(trial)
    sweep = json.loads((copy / "manifest.json").read_text())
    sweep["finished"]["lstm/seed-2"] = sweep["finished"]["lstm/trial-1"] | {"best": None}
    (copy / "manifest.json").write_text(json.dumps(sweep))
    assert "Training" not in casctl(*words(lm_data, copy, *TUNING)).err
    casctl("evaluate", copy / "lstm/seed-1", "--save", "mine")
    shown = casctl("report", copy).out
    assert "flatters the mean: lstm/seed-2" in shown and "evaluation 'mine', so it is left out" in shown
    [[table]] = [sweep["tables"] for sweep in json.loads((copy / "results.json").read_text())["sweeps"]]
    assert [len(group["values"]) for group in table["groups"]] == [1, 2]
    assert "lstm/seed-2" in casctl("compare", copy / "mogrifier", "--against", copy / "lstm").err


def test_smoothing_is_not_searched_by_the_smoothed_loss(casctl, data, tmp_path):
    search = ["--search", "label-smoothing=0,0.2", "--trials", 2]
    assert "nll_loss" in casctl("sweep", data, "--arch", "cas_lstm_tiny", "--out", tmp_path, *search, status=1).err


@pytest.mark.parametrize("name", ["results.md", "results.json"])
def test_a_report_replaces_only_its_own_files(casctl, copy, name):
    for notes in ("# My results\n", '{"sweeps": 3}', "[1]"):
        (copy / name).write_text(notes)
        assert name in casctl("report", copy, status=1).err
        assert (copy / name).read_text() == notes and len(list(copy.glob("results.*"))) == 1
    (copy / name).unlink()
    casctl("report", copy)
    assert casctl("report", copy, "--title", "Again").out.startswith("# Again")
    with (copy / "results.md").open("a") as file:
        file.write("A remark of my own.\n")
    assert "results.md" in casctl("report", copy, status=1).err


@pytest.mark.parametrize(
    ("change", "message"), [({"models": {"../other": []}}, "plain name"), ({"seeds": 10**9}, "limit of 1,000")]
)
def test_a_sweeps_manifest_is_not_trusted(casctl, copy, change, message):
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | change))
    assert message in casctl("report", copy, status=1).err
