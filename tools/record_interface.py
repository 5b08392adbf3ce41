"""Records the public interface of the installed package, for test_released_interface.py to hold later versions to.

Run it once for each release. It writes tests/stored/interface-RELEASE.json, and never replaces a record.

A record maps a heading, such as "casctl train", to its entries, and each entry to its properties. An entry has only
properties that users can depend on, so any change to one is a break.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import typer.main

import cas_lstm_plugins
from casctl.app import app

TESTS = Path(__file__).resolve().parents[1] / "tests"
STORED = TESTS / "stored"
PUBLIC_MODULES = ("cas_lstm_plugins", "cas_lstm_plugins.nn", "cas_lstm_plugins.ops")
EXPORTS = {"translation model": "cas-lstm", "language model": "mogrifier", "classifier": "classifier"}


def all_commands(command=None, path="casctl"):
    """Yields ("casctl preprocess lm", command) and so on, with each group before its members."""
    command = command or typer.main.get_command(app)
    yield path, command
    for name, member in getattr(command, "commands", {}).items():
        yield from all_commands(member, f"{path} {name}")


def public_objects():
    """Yields the full name and the value of everything that the public modules export."""
    for module_name in PUBLIC_MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            yield f"{module_name}.{name}", getattr(module, name)


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("cas_lstm_plugins")


def class_methods(cls):
    """The public methods that we define on an exported class, apart from torch's hook for printing it."""
    members = inspect.getmembers(cls, inspect.isroutine)
    return {name: method for name, method in members if is_ours(method) and name[0] != "_" and name != "extra_repr"}


def load_stored_models():
    """What `load` returns for each task. Their classes are internal, so this is the only public way to them."""
    with tempfile.TemporaryDirectory() as folder, tarfile.open(STORED / "format-1.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder, [member for member in archive if "/export" in member.name])
        return {
            task: cas_lstm_plugins.load(Path(folder, name, "export"), device="cpu") for task, name in EXPORTS.items()
        }


def model_methods(model):
    """The public methods of a loaded model, which are those that are named after a command, and a few more."""
    names = [*typer.main.get_command(app).commands, "nbest", "align", "with_text_form"]
    names += ["score_continuations", "next_token"]
    return {name: getattr(model, name) for name in names if inspect.ismethod(getattr(model, name, None))}


def describe_command(command):
    entries = {}
    position = 0
    for parameter in command.params:
        properties = {"required": parameter.required, "values": parameter.nargs}
        if parameter.param_type_name == "argument":
            position += 1
            entries[f"argument {position}"] = properties
            continue
        if parameter.is_flag:
            properties["values"] = 0
        if parameter.multiple:
            properties["repeatable"] = True
        if parameter.default is not None and not parameter.required:
            properties["default"] = str(parameter.default)
        entries |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], properties)
    return entries


def describe_recipe(script):
    """The options that a recipe's --help lists."""
    usage = subprocess.check_output(["bash", script, "--help"], text=True, env=os.environ | {"PYTHON": sys.executable})
    return {option: {} for option in re.findall(r"^  (--[\w-]+|[a-z]\w+(?=  ))", usage, re.MULTILINE)}


def describe_flags(component):
    """The flags that a model, task, criterion, optimiser or schedule adds to fairseq's command line."""
    parser = argparse.ArgumentParser(add_help=False)
    component.add_args(parser)
    entries = {}
    for action in parser._actions:
        properties = {"values": 1 if action.nargs is None else action.nargs}
        if action.default is not None:
            properties["default"] = str(action.default)
        entries |= dict.fromkeys(action.option_strings or [action.dest], properties)
    for field in dataclasses.fields(getattr(component, "__dataclass")):
        flag = "--" + field.name.replace("_", "-")
        if flag in entries and field.default not in (None, dataclasses.MISSING):
            entries[flag]["default"] = str(field.default)  # fairseq hides a model's defaults from the parser
        for choice in field.metadata.get("choices") or ():
            entries[f"{flag} {choice}"] = {}
    return entries


def describe_registries():
    cas_lstm_plugins.register()
    from fairseq import criterions, models, optim, tasks
    from fairseq.optim import lr_scheduler

    registries = {
        "model": models.MODEL_REGISTRY,
        "task": tasks.TASK_REGISTRY,
        "criterion": criterions.CRITERION_REGISTRY,
        "optimizer": optim.OPTIMIZER_REGISTRY,
        "schedule": lr_scheduler.LR_SCHEDULER_REGISTRY,
    }
    record = {}
    for kind, registry in registries.items():
        for name, component in registry.items():
            if is_ours(component):
                record[f"{kind} {name}"] = describe_flags(component)
    record["architectures"] = {
        name: {"model": models.ARCH_MODEL_NAME_REGISTRY[name]}
        for name, model in models.ARCH_MODEL_REGISTRY.items()
        if is_ours(model)
    }
    return record


def describe_signature(function):
    """A parameter that can be passed by position has that position. `self` is left out."""
    entries = {}
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    for position, parameter in enumerate(parameters):
        if parameter.kind == parameter.VAR_KEYWORD:
            continue  # it may be spelt out later; the test calls the methods with the keywords that it stands for
        if parameter.kind == parameter.VAR_POSITIONAL:
            entries["*"] = {"position": position}
            continue
        properties = {"required": parameter.default is parameter.empty}
        if not properties["required"]:
            properties["default"] = repr(parameter.default)
        if parameter.kind != parameter.KEYWORD_ONLY:
            properties["position"] = position
        if parameter.kind != parameter.POSITIONAL_ONLY:
            properties["keyword"] = True
        entries[parameter.name] = properties
    return entries


def describe_python(models):
    record = {}
    for name, value in public_objects():
        if inspect.isclass(value) and issubclass(value, Exception):
            record[name] = {base.__name__: {} for base in value.__mro__ if not is_ours(base)}
            continue
        record[name] = describe_signature(value)
        if inspect.isclass(value):
            record |= {f"{name}.{key}": describe_signature(method) for key, method in class_methods(value).items()}
    for task, model in models.items():
        record |= {f"{task}.{key}": describe_signature(method) for key, method in model_methods(model).items()}
    return record


def describe_interface(models, recipes):
    """The whole record, for the `models` of `load_stored_models` and a folder of recipes."""
    record = {path: describe_command(command) for path, command in all_commands()}
    for script in sorted(recipes.glob("*.sh")):
        if script.name != "lib.sh":
            record[f"recipe {script.name}"] = describe_recipe(script)
    record["recipe files"] = {path.name: {} for path in sorted(recipes.iterdir()) if path.name != "lib.sh"}
    return record | describe_registries() | describe_python(models)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", type=Path, default=TESTS.parent / "recipes", help="the release's recipes folder")
    parser.add_argument("release", help="its version, or its commit")
    arguments = parser.parse_args()
    path = STORED / f"interface-{arguments.release}.json"
    if path.exists():
        parser.error(f"{path} exists, and must stay as it is.")
    record = describe_interface(load_stored_models(), arguments.recipes)
    lines = [f"{json.dumps(heading)}:{json.dumps(record[heading], separators=(',', ':'))}" for heading in record]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
