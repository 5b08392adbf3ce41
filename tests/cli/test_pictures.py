import json
import shutil
from xml.etree import ElementTree

import matplotlib.image
import pytest
import torch

from cas_lstm_plugins.analysis.pictures import draw_views
from cas_lstm_plugins.analysis.views import stack_view
from cas_lstm_plugins.families.inspector import Inspector
from cas_lstm_plugins.families.lm.preprocess_cfl import CFLOptions, preprocess_cfl
from cas_lstm_plugins.families.loading import open_model
from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.storage import run_folder

GERMAN, ENGLISH = "Wir sagen, dass der Hund die Katze sieht.", "We say that the dog sees the cat."


def views(casctl, *words, **options):
    found = json.loads(casctl("inspect", *words, "--json", **options).out)["views"]
    return {(view["view"], view["part"]): view for view in found}


def test_a_recurrent_translator(casctl, run, tmp_path):
    lines = f"\n{GERMAN}\nIch hoffe, dass die Maus das Kind ruft.\n".encode()
    found = views(casctl, run, "--line", 2, "-o", tmp_path / "a.png", stdin=lines)
    parts = ["encoder", "encoder, right to left", "decoder"]
    expected = [*(("gates", part) for part in parts), *(("histograms", f"{part}, layer 2") for part in parts)]
    assert list(found) == [*expected, ("attention", "")]
    attention, counts = found["attention", ""], found["histograms", "decoder, layer 2"]["counts"]
    assert "".join(attention["target"]).replace("\u2581", " ") == f" {ENGLISH}</s>"
    assert torch.tensor(attention["weights"]).sum(1).sub(1).abs().max() < 1e-5
    assert sum(counts["gate"]) == sum(counts["distance"]) == 64 * sum(counts["range"]) > 64 * len(attention["target"])
    assert matplotlib.image.imread(tmp_path / "a.png").std() > 0.05
    # Read backwards, only the last token has the same gates whatever comes before it.
    other = views(casctl, run, "--text", "Ich hoffe.", "--target", "I hope.", "--view", "gates")
    for part, place in (("encoder, right to left", -1), ("decoder", 0)):
        same = found["gates", part]["mean"][0][place] == pytest.approx(other["gates", part]["mean"][0][place], abs=1e-6)
        assert same == (part != "decoder")


def test_the_top_of_the_stack_is_the_layers_attention(lm_run):
    inspector, weights = Inspector(open_model(lm_run), 50), []
    [layer] = (module for module in inspector._model.modules() if isinstance(module, StackAttention))
    hook = layer.register_forward_pre_hook(lambda module, given: weights.append(given[0]))
    [view] = inspector.views([ENGLISH], [None], 0)
    hook.remove()
    assert view["tokens"] == ["<s>", *ENGLISH.split()] and view["part"] == "layer 2"
    torch.testing.assert_close(torch.tensor(view["top"]), layer.attention_weights(weights[0])[0, 0].sum((1, 2)))


def test_a_sure_stack_gives_its_brackets():
    actions = torch.full((5, 1, 1, 3), -50.0)
    actions[range(5), 0, 0, [0, 0, 1, 2, 0]] = 0
    nondeterministic = stack_view(actions, "abcde")
    assert nondeterministic["brackets"] == "\u27e8a \u27e8b c d\u27e9 \u27e8e"
    for view in (nondeterministic, stack_view(actions[:, 0, 0, [0, 2, 1]], "abcde")):
        assert torch.tensor(view["top"]).argmax(1).tolist() == [1, 2, 2, 1, 5]
        assert torch.tensor(view["actions"]["pop"]).round().tolist() == [0, 0, 0, 1, 0]


def test_a_stack_translator_and_a_mogrifier(casctl, stack_run, stream_run, tmp_path):
    done = casctl("inspect", stack_run, "--text", GERMAN, "--max-tokens", 5, "-o", tmp_path / "a.svg")
    assert [line[:17] for line in done.out.splitlines()] == ["encoder, layer 2:", "decoder, layer 2:"]
    assert "Only the first 5 tokens" in done.err and ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    [view] = views(casctl, stream_run, "--text", ENGLISH, "-o", tmp_path / "b.png").values()
    assert view["rows"][:2] == ["layer 1, round 1: input", "layer 1, round 2: state"] and len(view["mean"]) == 6


def test_any_text_can_be_drawn(tmp_path, caplog, recwarn):
    tokens = ["$x$", "$\\bad{$", "[red]", "\u03bb\u044f", "\U00010ff0", "\x00", "w" * 500]
    draw_views([{"part": "", "tokens": tokens} | stack_view(torch.randn(7, 3), tokens)], tmp_path / "a.png")
    assert "No installed font has \U00010ff0" in caplog.text and not recwarn.list
    assert max(matplotlib.image.imread(tmp_path / "a.png").shape) < 1000


def test_curves_join_the_seeds_of_a_model(casctl, lm_run, stream_run, tmp_path):
    runs = [shutil.copytree(lm_run, tmp_path / f"tf-{seed}") for seed in (1, 2)]
    events = [own for own in run_folder.read_metrics(lm_run) if own["event"] == "valid"]
    shifted = (json.dumps(own | {"loss": own["loss"] + 2}) + "\n" for own in events[:-1])
    (runs[1] / "metrics.jsonl").write_text("".join(shifted))
    both, other = json.loads(casctl("plot", *runs, stream_run, "--log", "--json", "-o", tmp_path / "a.png").out)[
        "curves"
    ]
    assert (both["name"], other["name"]) == (f"{tmp_path}/tf-*", str(stream_run)) and (tmp_path / "a.png").exists()
    assert both["x"] == [own["updates"] for own in events[:-1]] and both["least"] == [
        own["loss"] for own in events[:-1]
    ]
    assert both["mean"] == pytest.approx([loss + 1 for loss in both["least"]])


def test_a_context_free_task_by_length(casctl, fit, tmp_path):
    preprocess_cfl(
        "dyck",
        tmp_path / "data",
        CFLOptions(train_size=20, valid_size=10, test_size=2, lengths=(4, 8), test_lengths=(4, 10)),
    )
    fit(tmp_path / "run", data=tmp_path / "data", arch="stack_rnn_lm_cfl", max_updates=1)
    [curve] = json.loads(casctl("plot", tmp_path / "run", "--by-length", "--json").out)["curves"]
    rows = json.loads(casctl("evaluate", tmp_path / "run", "--json").out)["by_length"]
    assert curve["x"] == [4, 6, 8, 10] and curve["mean"] == [row["cross_entropy_difference"] for row in rows]
    [view] = views(casctl, tmp_path / "run", "--text", "([])()").values()
    assert view["tokens"] == list("([])()") and len(view["best_run"]) == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["inspect", "--text", "We"], "--output"),
        (["inspect", "--text", "We", "-o", "a.jpg"], ".png or .svg"),
        (["inspect", "--text", " ", "--json"], "no token"),
        (["inspect", "--json"], "standard input has no line 1"),
        (["inspect", "--text", "We", "--target", "Wir", "--json"], "for translation"),
        (["inspect", "--text", "We", "--view", "gates", "--json"], "Choose from: stack"),
        (["plot", "--metric", "bleu", "--json"], "Unknown validation metric"),
        (["plot", "--by-length", "--json"], "not a model of a context-free task"),
    ],
)
def test_refusals(casctl, lm_run, words, message):
    assert message in casctl(words[0], lm_run, *words[1:], status=1).err


def test_an_unknown_word_keeps_its_spelling(casctl, lm_run):
    done = casctl("inspect", lm_run, "--text", "We zebra <unk>", "--json")
    assert json.loads(done.out)["views"][0]["tokens"] == ["<s>", "We", "zebra (?)", "<unk>"] and "2 of the" in done.err
