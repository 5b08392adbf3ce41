"""Every task on one rank and on two, unbroken and resumed."""

import dataclasses
import random

import pytest
from torch.testing import assert_close

from cas_lstm_plugins.families.classification.preprocess import preprocess_classification
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.families.translation.preprocess import TranslationOptions, preprocess_translation
from cas_lstm_plugins.models.weights import read_checkpoint, stored_task_state
from cas_lstm_plugins.plugin.stopping import Clock
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.events import parse_event
from cas_lstm_plugins.training.layout import Machines
from cas_lstm_plugins.training.plan import plan_training
from tests.helpers import called_graphs, trainers

STREAM = "--tokens-per-sample 4 --valid-streams 3 --average-after 2 --l2-penalty 0.01 --state-reset 0.2"
FAMILIES = {  # architecture, its data, its flags, and its rates of dropout
    "recurrent": ("cas_lstm_tiny", "pairs", "--mogrifier-rounds 2 --warmup-updates 2", ["dropout"]),
    "stack": ("stack_transformer_tiny", "pairs", "--warmup-updates 2", ["dropout"]),
    "sentences": ("stack_transformer_lm_tiny", "lines", "--stack superposition --lr-patience 0", ["dropout"]),
    "streams": (
        "mogrifier_lm_tiny",
        "lines",
        STREAM,
        [f"{x}-dropout" for x in ("input", "inter-layer", "state", "output")],
    ),
    "classifier": ("cas_classifier_tiny", "labels", "--lr-period-updates 9", ["embed-dropout", "head-dropout"]),
}


@pytest.fixture(scope="module")
def folders(corpus, write_pairs, tmp_path_factory):
    """41 sentences: at 6 a batch, an epoch has 7 batches, and the last has 5."""
    folder, draw = tmp_path_factory.mktemp("ranks"), random.Random(0)
    pairs = list(zip(*(path.read_text(encoding="utf-8").splitlines() for path in corpus["train"]), strict=True))
    files = {"train": write_pairs(folder / "train", pairs[:41]), "valid": write_pairs(folder / "valid", pairs[41:54])}
    preprocess_translation(files, folder / "pairs", TranslationOptions(vocab_size=120, max_ratio=0))
    preprocess_lm({split: paths[1] for split, paths in files.items()}, folder / "lines", LMOptions(unit="word"))
    for split, part in (("train", pairs[:41]), ("valid", pairs[41:54])):
        rows = [("text1", "text2", "label"), *((*pair, draw.choice("ab")) for pair in part)]
        (folder / f"{split}.tsv").write_text("\n".join(map("\t".join, rows)), encoding="utf-8")
    preprocess_classification({split: folder / f"{split}.tsv" for split in files}, folder / "labels")
    return folder


@pytest.fixture
def run(folders, tmp_path):
    """Trains, or resumes, the named run. Returns its last checkpoint, and its losses by epoch and validation."""

    def run(name, family, ranks, flags, dropout, replay=False, **options):
        arch, data, family_flags, rates = FAMILIES[family]
        words = f"{family_flags} --batch-size 6 --required-batch-size-multiple 1 --adam-eps 0.01 {flags}".split()
        words += [word for rate in rates for word in (f"--{rate}", str(dropout))]
        # Planned afresh each time: with no manifest, the folder is resumed by fairseq alone.
        request = TrainConfig(
            data=folders / data,
            arch=arch,
            out=tmp_path / "new",
            fairseq_flags=words,
            machines=Machines(ranks),
            **options,
        )
        plan = plan_training(request)
        words = [word.replace(str(request.out), str(tmp_path / name)) for word in plan.words]
        plan = dataclasses.replace(plan, words=words, config=dataclasses.replace(request, out=tmp_path / name))
        log = trainers.train(plan, setup=called_graphs.use_calls_for_good if replay else None)
        assert ("replay runs for" in log) == replay and "Instead the eager update runs" not in log
        events = [event for event in map(parse_event, log.splitlines()) if event and event["event"] != "train"]
        return read_checkpoint(tmp_path / name / "checkpoint_last.pt"), [event["loss"] for event in events]

    return run


def state(checkpoint):
    task = stored_task_state(checkpoint)
    of_task = {key: task[key] for key in ("best", "validations_since_best", "average", "streams") if key in task}
    return checkpoint["model"], of_task, checkpoint["optimizer_history"][-1]["num_updates"]


def mostly_slow(*quick):
    return [pytest.param(family, marks=[] if family in quick else [pytest.mark.slow]) for family in FAMILIES]


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("family", "batches"), [("recurrent", 3), *slow(*((family, 4) for family in FAMILIES), ("streams", 1))]
)
def test_two_ranks_match_one_that_accumulates(run, family, batches):
    """At 4 batches an update, the last update of an epoch leaves one rank a real batch and then none. At 3 or 1,
    batches are cut in two.
    """
    flags = f"--update-freq {batches}" + " --head-norm none" * (family == "classifier")
    (one, losses), (two, two_losses) = (run(str(ranks), family, ranks, flags, 0, max_epochs=2) for ranks in (1, 2))
    assert_close(state(two), state(one), atol=2e-3 if family == "streams" else 2e-5, rtol=1e-3)
    assert two_losses == pytest.approx(losses, abs=2e-3) and len(losses) == 4


@pytest.mark.parametrize(
    ("family", "ranks", "precision"),
    [
        ("streams", 2, "fp32"),
        *slow(
            *((family, 2, "fp32") for family in FAMILIES if family != "streams"),
            ("streams", 1, "bf16"),
            ("stack", 1, "bf16"),
        ),
    ],
)
def test_a_run_stopped_in_its_second_epoch_resumes_exactly(run, family, ranks, precision):
    flags = "--update-freq 2 --validate-interval-updates 3"
    stop, end = (11, 19) if family == "streams" else (5, 10)
    whole, _ = run("whole", family, ranks, flags, 0.2, max_updates=end, precision=precision)
    stopped, _ = run("parts", family, ranks, flags, 0.2, max_updates=stop, precision=precision)
    place = stopped["extra_state"]["train_iterator"]
    assert place["epoch"] == 2 and place["iterations_in_epoch"] > 0
    parts, _ = run("parts", family, ranks, flags, 0.2, max_updates=end, precision=precision)
    assert_close(state(parts), state(whole), atol=0, rtol=0)
    assert parts["optimizer_history"][-1] == whole["optimizer_history"][-1]


@pytest.mark.parametrize("family", mostly_slow("classifier"))
def test_two_ranks_that_replay_match_two_that_do_not(run, family):
    """One rank ends the epoch with a real batch and a filler. The classifier keeps its batch norm."""
    plain, losses = run("plain", family, 2, "--update-freq 4", 0, max_epochs=1)
    replayed, replayed_losses = run("replayed", family, 2, "--update-freq 4", 0, replay=True, max_epochs=1)
    assert_close(state(replayed), state(plain), atol=2e-5, rtol=1e-3)
    assert replayed_losses == pytest.approx(losses, abs=2e-3) and len(losses) == 2


@pytest.mark.parametrize("family", mostly_slow("streams"))
def test_a_run_that_replays_resumes_exactly(run, family):
    options = {"flags": "--update-freq 2", "dropout": 0.2, "replay": True}
    options["precision"] = "bf16" if family in ("streams", "stack") else "fp32"
    whole, _ = run("whole", family, 1, max_updates=6, **options)
    for updates in (3, 6):
        parts, _ = run("parts", family, 1, max_updates=updates, **options)
    assert_close(state(parts), state(whole), atol=0, rtol=0)


def test_a_run_moves_to_other_ranks_mid_epoch_with_the_same_dropout(run):
    whole, _ = run("whole", "streams", 1, "--update-freq 2", 0.2, max_updates=5)
    for ranks, updates in ((2, 3), (1, 5)):
        parts, _ = run("parts", "streams", ranks, "--update-freq 2", 0.2, max_updates=updates)
    assert_close(state(parts), state(whole), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("validation", [0.5, 7.0])
@pytest.mark.parametrize("every", [10, 33, 1000])
@pytest.mark.parametrize("limit", [60, 61, 67, 75, 100])
def test_the_clock_leaves_time_for_the_last_validation(validation, every, limit):
    clock, now = Clock(), 5.0
    for update in range(1, 1000):
        clock.updated(now := now + 1)
        stop = clock.must_stop(now, limit, update % every == 0, validation_size=1.5 * validation)
        closing = validation if stop or update % every == 0 else None
        clock.training_again(now := now + (closing or 0), closing)
        if stop:
            break
    assert limit - 3 * validation - 2 < now <= limit
