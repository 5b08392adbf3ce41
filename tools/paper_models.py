"""Builds every model of every recipe at the scale `paper`, and takes one update with it.

Too slow for the test suite. Run it with the package installed; it exits with 1 if any model fails. The data is the
first lines of each corpus and the batch is small, so a model with no parameter budget has a smaller vocabulary here.
"""

import argparse
import dataclasses
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

from cas_lstm_plugins import UserError
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.experiments.sweep import Sweep, parse_models
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training
from casctl.app import app
from tests.helpers import trainers

RECIPES = Path(__file__).parent.parent / "recipes"
FEW = {"cfl": ["--train-size=20", "--valid-size=1", "--test-size=1"]}
FEW["reverse-copy"] = FEW["cfl"]


def take_updates(words):
    """Yields each model's name and its number of parameters, or what went wrong."""
    given = typer.main.get_command(app).commands["sweep"].make_context("sweep", words).params
    base = TrainConfig(
        data=Path(given["data"]), arch=given["arch"], out=Path(given["out"]), fairseq_flags=given["fairseq_flags"] or ()
    )
    sweep = Sweep(
        base=base,
        models=parse_models(given["model"]),
        seeds=1,
        search=given["search"],
        trials=1 if given["search"] else 0,
    )
    for request in (sweep.trial_runs() or sweep.seed_runs({})).values():
        small = ["--update-freq", "1", "--disable-validation"]
        small += ["--batch-size", "2"] if "batch_size" in ARCHITECTURES[request.arch].preset else []
        name = f"{base.out.name}/{request.out.parent.name}"
        request.out.parent.mkdir(parents=True)
        try:
            plan = plan_training(
                dataclasses.replace(request, max_updates=1, fairseq_flags=[*request.fairseq_flags, *small])
            )
            log = trainers.train(dataclasses.replace(plan, words=[*plan.words, "--no-save"]))
            assert '"train_num_updates": "1"' in log, log[-2000:]
            yield name, plan.parameters
        except (UserError, AssertionError) as error:
            yield name, error
        shutil.rmtree(request.out.parent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", type=Path, help="by default all")
    parser.add_argument("--mirror", help="as for a recipe; without it, the text is generated")
    args, failed = parser.parse_args(), False
    every = [path for path in sorted(RECIPES.glob("*.sh")) if path.stem not in ("lib", "quickstart", "gpu_check")]
    for recipe in args.recipes or every:
        with tempfile.TemporaryDirectory() as out:
            options = [
                "--scale",
                "paper",
                "--dry-run",
                "--out",
                out,
                *(["--mirror", args.mirror] if args.mirror else []),
            ]
            lines = subprocess.run([recipe.absolute(), *options], capture_output=True, text=True, check=True).stdout
            for _, command, *words in map(shlex.split, dict.fromkeys(lines.splitlines())):
                if command == "download":
                    app([command, *words[:-1], "--head=600", "--stand-in"], standalone_mode=False)
                elif command == "preprocess":
                    app([command, *words, *FEW.get(words[0], [])], standalone_mode=False)
                elif command == "sweep":
                    for name, result in take_updates(words):
                        failed |= not isinstance(result, int)
                        print(
                            f"{name}: {f'{result:,} parameters' if isinstance(result, int) else f'FAILED. {result}'}",
                            flush=True,
                        )
    sys.exit(failed)


if __name__ == "__main__":
    main()
