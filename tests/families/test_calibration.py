import json
import random
import shutil

import pytest
import torch

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.families.classification import calibration
from cas_lstm_plugins.families.classification.calibration import fit_temperature
from cas_lstm_plugins.families.classification.evaluation import calibration_error
from cas_lstm_plugins.families.classification.preprocess import ClassificationOptions, preprocess_classification

TEXTS = ["good w1 w2", "w3 bad"]


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CAS_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def noisy_run(fit, tmp_path_factory):
    """One word gives the label three times in four. The other words let the model learn its rows by heart."""
    folder, draw = tmp_path_factory.mktemp("noisy"), random.Random(0)
    files = {name: folder / f"{name}.csv" for name in ("train", "valid", "test")}
    for path, count in zip(files.values(), (128, 1000, 1000), strict=True):
        rows = ["text,label"]
        for label, other in draw.choices([("good", "bad"), ("bad", "good")], k=count):
            words = [label if draw.random() < 0.75 else other, *(f"w{draw.randrange(60)}" for _ in range(3))]
            rows.append(f"{' '.join(words)},{label}")
        path.write_text("\n".join(rows))
    preprocess_classification(files, folder / "data", ClassificationOptions())
    fit(folder / "run", data=folder / "data", arch="cas_classifier_tiny", max_epochs=25)
    return folder / "run"


@pytest.mark.parametrize(("temperature", "classes"), [(0.5, 2), (1.0, 5), (6.0, 3)])
def test_the_temperature_that_drew_the_labels_is_found(temperature, classes):
    honest = 2 * torch.randn(20_000, classes, generator=torch.manual_seed(0))
    labels = torch.multinomial(honest.softmax(1), 1)[:, 0]
    assert fit_temperature(honest * temperature, labels) == pytest.approx(temperature, rel=0.03)


def test_rows_that_are_all_right_do_not_bring_certainty():
    logits = torch.tensor([[3.0, 0.0]] * 18)
    temperature = fit_temperature(logits, torch.zeros(18, dtype=torch.long))
    assert (logits / temperature).softmax(1)[0, 0] == pytest.approx(19 / 20, abs=1e-3)


def test_errors_cancel_within_a_bin_and_not_between_bins():
    assert calibration_error([0.75] * 4, [True, True, True, False]) == 0
    assert calibration_error([1.0, 0.94, 0.55, 0.55], [True, False, True, True]) == pytest.approx((0.94 + 0.9) / 4)


def test_an_overfitted_model_is_calibrated_and_keeps_its_labels(casctl, noisy_run, tmp_path):
    def measured(model):
        return json.loads(casctl("evaluate", model, "--checkpoint", "last", "--json", *words).out)

    words = ["--input", noisy_run.parent / "test.csv"]
    shutil.copytree(noisy_run, tmp_path / "bare", ignore=shutil.ignore_patterns("valid.*"))
    raw, scaled = measured(tmp_path / "bare"), measured(noisy_run)
    assert raw["temperatures"] == [1] and raw["confusion"] == scaled["confusion"]
    assert scaled["calibration_error"] < 0.06 < 0.15 < raw["calibration_error"]
    assert scaled["cross_entropy"] < raw["cross_entropy"]
    assert "not calibrated" in casctl("classify", tmp_path / "bare", stdin=b"good").err


def test_each_checkpoint_is_fitted_once(noisy_run, monkeypatch):
    def temperatures():
        return [cas_lstm_plugins.load(noisy_run, checkpoint=which).temperatures for which in ("best", "last")]

    best, last = temperatures()
    monkeypatch.setattr(calibration, "fit_temperature", None)
    assert temperatures() == [best, last] and best != last


def test_a_mean_of_checkpoints_gets_a_temperature_of_its_own(casctl, noisy_run, tmp_path):
    casctl("export", noisy_run, "--out", tmp_path / "mean", "--average", 6, "--even-if-worse")
    model = cas_lstm_plugins.load(tmp_path / "mean")
    rows = [json.loads(line) for line in (noisy_run / "text/valid.jsonl").open()]
    results = model.classify(row["texts"] for row in rows)
    log_probs = torch.tensor([list(result.probabilities.values()) for result in results]).log()
    labels = torch.tensor([model.labels.index(row["label"]) for row in rows])
    assert fit_temperature(log_probs, labels) == pytest.approx(1, abs=2e-3)  # nothing is left to correct


def test_exports_keep_the_temperature_of_their_own_weights(casctl, noisy_run, tmp_path):
    casctl("export", noisy_run, "--out", tmp_path / "last", "--checkpoint", "last")
    casctl("export", noisy_run, "--out", tmp_path / "best")
    for which in ("best", "last"):
        run = cas_lstm_plugins.load(noisy_run, checkpoint=which)
        assert cas_lstm_plugins.load(tmp_path / which).classify(TEXTS) == run.classify(TEXTS)

    members = [cas_lstm_plugins.load(tmp_path / which).classify(TEXTS)[0] for which in ("best", "last")]
    together = cas_lstm_plugins.load(tmp_path / "best", tmp_path / "last").classify(TEXTS)[0]
    assert together.probabilities["good"] == pytest.approx(sum(own.probabilities["good"] for own in members) / 2)

    manifest = tmp_path / "last/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"temperature": -1}))
    with pytest.raises(UserError, match="damaged"):
        cas_lstm_plugins.load(tmp_path / "last").classify(TEXTS)
