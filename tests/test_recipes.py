"""The recipes' dry runs. `tools/paper_models.py` and the scale smoke really train."""

import json
import shlex
import shutil
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest
import typer

from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.experiments.sweep import draw_trials, parse_models
from casctl.app import app

FOLDER = Path(__file__).parent.parent / "recipes"
RECIPES = sorted(path for path in FOLDER.glob("*.sh") if path.stem not in ("lib", "quickstart", "gpu_check"))
GENERATED = {"cfl", "reverse_copy"}  # these download nothing
SEARCHING = {  # by scale, the recipes whose sweeps all search, and single sweeps that do
    "smoke": {"iwslt14_de_en"},
    "small": {"multi30k", "ptb-word"},
    "paper": {
        "cfl",
        "europarl_de_en",
        "iwslt14_de_en",
        "multi30k",
        "ptb_stack_attention",
        "question_formation",
        "reverse_copy",
        "syntax",
    },
}


def dry_run(recipe, *options):
    """Each command's name and its options, as casctl parses them."""
    done = subprocess.run([recipe, "--dry-run", *options], capture_output=True, text=True, check=True)
    for line in done.stdout.splitlines():
        command, (_, *words) = typer.main.get_command(app), shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = [word for word in takewhile(lambda word: word != "--", words) if word.startswith("--")]
        repeatable = {name for parameter in command.params if parameter.multiple for name in parameter.opts}
        assert all(options.count(name) == 1 for name in set(options) - repeatable), line
        yield command.name, command.make_context(command.name, words).params


@pytest.mark.parametrize("scale", ["smoke", "small", "paper"])
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_dry_run_gives_commands_that_parse_and_writes_nothing(recipe, scale, tmp_path):
    commands = list(dry_run(recipe, "--scale", scale, f"--out={tmp_path / 'my out'}", "--seeds", "2"))
    sweeps = [options for name, options in commands if name == "sweep"]
    assert sweeps and commands[-1][0] == "report" and commands[-1][1]["note"][1].startswith("Departures")
    for sweep in sweeps:
        assert sweep["arch"] in ARCHITECTURES and sweep["seeds"] == 2
        reproduces = str(sweep["out"]).endswith(("-rns", "published-en-de"))  # the other sweeps compare
        assert reproduces or len(parse_models(sweep["model"])) > 1
        assert sweep["precision"] == ("auto" if scale == "paper" else None)
        searches = recipe.stem in SEARCHING[scale] or Path(sweep["out"]).name in SEARCHING[scale]
        searches &= not str(sweep["out"]).endswith(("-rns", "-en-de"))  # published protocols with fixed rates
        assert bool(sweep["search"]) == bool(sweep["trials"]) == searches
        if sweep["search"]:
            trials = draw_trials(sweep["search"], sweep["trials"], sweep["search_seed"])
            searched = [f"--{entry.partition('=')[0]}" for entry in sweep["search"]]
            assert [trial[::2] for trial in trials] == [searched] * sweep["trials"]
            assert len(set(map(tuple, trials))) == sweep["trials"] > 1
    wholes = {options["whole"] for name, options in commands if name == "download"}
    assert wholes == (set() if recipe.stem in GENERATED else {scale == "paper"})
    assert not list(tmp_path.iterdir())


def test_every_published_figure_has_a_model_and_an_evaluation(tmp_path):
    (tmp_path / "wsj/02").mkdir(parents=True)
    models, saved = {}, set()
    runs = [*([recipe] for recipe in RECIPES), [FOLDER / "ptb_stack_attention.sh", "--mirror", tmp_path]]
    for name, options in (command for run in runs for command in dry_run(*run, "--scale", "paper")):
        if name == "sweep":
            models[Path(options["out"]).name] = parse_models(options["model"]).keys()
        if name == "evaluate":
            saved.add((Path(options["models"][0]).name, options["save"]))
    published = json.loads((FOLDER / "published.json").read_bytes())
    assert published.keys() <= models.keys()
    figures = [
        (sweep, name, metrics) for sweep, entry in published.items() for name, metrics in entry["figures"].items()
    ]
    assert len(figures) > 10
    for sweep, name, metrics in figures:
        quoted = {model for scores in metrics.values() for model in scores}
        assert (sweep, name) in saved and quoted and quoted <= models[sweep]


@pytest.mark.parametrize("name", ["snli", "multinli", "quora", "cas_depth_lambda"])
def test_a_recipe_for_pairs_cuts_sentences_as_its_help_says(name):
    recipe = FOLDER / f"{name}.sh"
    flags = next(options for command, options in dry_run(recipe, "--scale", "paper") if command == "sweep")[
        "fairseq_flags"
    ]
    described = subprocess.run([recipe, "--help"], capture_output=True, text=True, check=True).stdout
    assert f"only the first {flags[flags.index('--train-length') + 1]} tokens" in described


def test_a_given_precision_replaces_the_paper_scales_choice():
    commands = dry_run(FOLDER / "multi30k.sh", "--scale", "paper", "--precision", "bf16")
    assert [options["precision"] for name, options in commands if name == "sweep"] == ["bf16"] * 3


def test_an_environment_is_installed_again_only_when_the_checkout_has_changed(tmp_path):
    for name in ("pyproject.toml", "setup.py", "recipes/constraints.txt", "cas_lstm_plugins/a.py", "cli/casctl/b.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    shutil.copy(FOLDER / "lib.sh", tmp_path / "recipes")
    (tmp_path / "env/bin").mkdir(parents=True)
    for name in ("pip", "python", "casctl"):
        (tmp_path / "env/bin" / name).write_text('#!/bin/sh\necho "$@" >> calls\n')
        (tmp_path / "env/bin" / name).chmod(0o755)

    def installs():
        subprocess.run(["bash", "-euc", "source recipes/lib.sh; use_environment env"], cwd=tmp_path, check=True)
        return (tmp_path / "calls").read_text().count("pip install")

    assert [installs(), installs()] == [1, 1]
    (tmp_path / "cli/casctl/b.py").write_text("changed")
    assert [installs(), installs()] == [2, 2]
    (tmp_path / "cas_lstm_plugins/a.py").unlink()
    assert installs() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--scale", "big"], "smoke, small or paper"),
        (["--seeds", "0"], "from 1 up"),
        (["--only", "x"], "No sweep"),
        (["--gpus"], "needs a value"),
        (["--seeds", "2", "--seeds=3"], "--seeds is given twice"),
        (["--gpus", "0", "--only", "a", "--only", "b", "--gpus", "1"], "--gpus is given twice"),
        (["--scale", "paper"], "is at scale small"),
    ],
)
def test_refusals(options, message, tmp_path):
    (tmp_path / ".scale").write_text("small\n")
    done = subprocess.run([FOLDER / "sst.sh", "--dry-run", "--out", tmp_path, *options], capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr
