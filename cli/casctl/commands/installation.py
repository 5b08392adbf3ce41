"""casctl archs, doctor and user-dir: what is installed, whether it works, and where it is."""

import dataclasses
from typing import Annotated

from typer import Argument, Exit

from cas_lstm_plugins import environment
from cas_lstm_plugins.architectures import ARCHITECTURES, find_architecture
from cas_lstm_plugins.doctor import diagnose
from cas_lstm_plugins.training import flags
from casctl.commands import options
from casctl.display import terminal


def archs(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Show this one's switches and training preset.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the architectures."""
    chosen = {name: find_architecture(name)} if name else ARCHITECTURES
    if as_json:
        terminal.print_json({key: dataclasses.asdict(architecture) for key, architecture in chosen.items()})
    elif name:
        architecture = chosen[name]
        print(f"{name}: {architecture.summary}\n")
        terminal.print_table(["Flag (after --)", "Value", "Meaning"], flags.model_options(name))
        for stack, settings in architecture.by_stack.items():
            print(f"With --stack {stack}: {flags.as_typed(settings)}")
        print(f"\nPreset: {flags.as_typed(architecture.preset)}")
        if architecture.suits_any_limit:
            print("Its flags replace the values above, and some are fitted to the data. `train --dry-run` shows those.")
        if baseline := {**architecture.without_rounds, **architecture.preset_without_rounds}:
            print(f"With --mogrifier-rounds 0: {flags.as_typed(baseline)}")
        if architecture.without_vectors:
            print(f"With no pretrained vectors: {flags.as_typed(architecture.without_vectors)}")
        end = f"{architecture.updates:,} updates" if architecture.updates else f"{architecture.epochs} epochs"
        print(f"With no limit given, training ends after {end} at the latest.")
    else:
        rows = [(key, architecture.task, architecture.summary) for key, architecture in chosen.items()]
        terminal.print_table(["Architecture", "Task", "Summary"], rows)


def doctor(as_json: options.Json = False) -> None:
    """Check the installation, and time each back end and compare it with the reference. Exits 1 on a fault."""
    with terminal.status("Checking; kernels are compiled on first use"):
        findings = list(diagnose())
    if as_json:
        terminal.print_json({"versions": environment.versions(), "checks": list(map(dataclasses.asdict, findings))})
    else:
        print(", ".join(f"{name} {version}" for name, version in environment.versions().items()), end="\n\n")
        rows = [(finding.name, "ok" if finding.ok else "FAILED", finding.detail) for finding in findings]
        terminal.print_table(["Check", "Result", "Detail"], rows)
    if not all(finding.ok for finding in findings):
        raise Exit(1)


def user_dir() -> None:
    """Print the folder to give stock fairseq commands as --user-dir."""
    print(environment.user_dir())
