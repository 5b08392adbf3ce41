"""Running a planned training in processes of its own, and keeping the run's records."""

import collections
import contextlib
import dataclasses
import datetime
import json
import logging
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cas_lstm_plugins import devices
from cas_lstm_plugins.environment import processor, versions
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.files import atomic_dir, atomic_write, is_vacant
from cas_lstm_plugins.processes import STOP_SIGNALS
from cas_lstm_plugins.storage import data_folder, run_folder
from cas_lstm_plugins.storage.manifest import RunManifest, Start, read_manifest, write_manifest
from cas_lstm_plugins.training import programs
from cas_lstm_plugins.training.events import TRAINING_BEGINS, Event, explain_failure, package_warning, parse_event
from cas_lstm_plugins.training.monitoring import check_divergence
from cas_lstm_plugins.training.plan import Plan

logger = logging.getLogger(__name__)

_LINES_KEPT_FOR_A_RANK = 200  # to explain a failure; NCCL's reason comes before several C++ stack traces


@dataclass(frozen=True)
class Outcome:
    saved: run_folder.CheckpointInfo | None
    limit: str | None  # the option that ended training
    trained: bool = True
    signal: int | None = None


def _create(plan: Plan) -> None:
    with atomic_dir(plan.config.out) as folder:
        data_folder.copy_vocabulary(plan.config.data, folder)
        shutil.copytree(plan.config.data / data_folder.TEXT, folder / data_folder.TEXT)
        write_manifest(folder, plan.manifest)


def _environment(plan: Plan) -> dict[str, str]:
    """That of the trainers."""
    import torch

    required = {"LOGLEVEL": "INFO", "PYTHONIOENCODING": "utf-8", programs.PARENT: str(os.getpid())}
    return plan.layout.environment(torch.get_num_threads()) | plan.environment | required


def _hardware(plan: Plan) -> str:
    import torch

    ranks = plan.layout.ranks
    if plan.layout.on_gpu:
        return f"{ranks} x {torch.cuda.get_device_name(devices.usable_gpus().usable[0])}"
    threads_of_a_rank = _environment(plan).get("OMP_NUM_THREADS", "")
    threads = ranks * (int(threads_of_a_rank) if threads_of_a_rank.isdecimal() else torch.get_num_threads())
    return f"{processor()}, {threads} {'threads' if threads > 1 else 'thread'}"


def _record_start(plan: Plan) -> None:
    run = plan.config.out
    updates = plan.resume.updates if plan.resume else 0
    start = Start(
        time=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        updates=updates,
        command=plan.command,
        versions=versions(),
        hardware=_hardware(plan),
    )
    starts = [*read_manifest(run, RunManifest).starts, start]
    write_manifest(run, dataclasses.replace(plan.manifest, starts=starts))
    kept = [event for event in run_folder.read_metrics(run) if event["updates"] <= updates]  # the rest are made again
    with atomic_write(run / run_folder.METRICS) as file:
        file.writelines(json.dumps(event) + "\n" for event in kept)


@contextlib.contextmanager
def handling_signals(handle: Callable[[int, object], None]) -> Iterator[None]:
    """For Ctrl-C and SIGTERM, which only the main thread gets."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _run_trainers(plan: Plan, on_line: Callable[[str], None]) -> int | None:
    """Returns the signal that stopped them, if one did."""
    layout = plan.layout
    command = [*programs.command("trainer"), *plan.words]
    if layout.ranks > 1:
        command = [*programs.command("launcher"), *layout.torchrun_options(), "--no-python", *command]
    last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT_FOR_A_RANK * layout.processes)
    received: list[int] = []
    began = False

    def pass_on(number: int, frame: object) -> None:
        """A first signal asks the trainer to save and stop. A second Ctrl-C kills it."""
        if received and number == signal.SIGINT:
            trainer.kill()
        else:
            trainer.terminate()
        received.append(number)

    with (
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=_environment(plan),
        ) as trainer,
        handling_signals(pass_on),
    ):
        try:
            for line in trainer.stdout or ():
                last_lines.append(line)
                began = began or TRAINING_BEGINS in line
                if warning := package_warning(line):
                    logger.warning("%s", warning)
                on_line(line)
            trainer.wait()
        finally:
            trainer.kill()
    # A signal may end a trainer that is still starting. That is no failure, but a last save that failed is one.
    ended_on_purpose = bool(received) and (not began or signal.SIGINT in received[1:])
    if trainer.returncode and not ended_on_purpose:
        raise explain_failure(trainer.returncode, list(last_lines), plan.smaller_batches)
    return received[0] if received else None


def _run_and_record(plan: Plan, on_event: Callable[[Event], None]) -> int | None:
    run = plan.config.out
    with (
        (run / run_folder.LOG).open("a", encoding="utf-8", buffering=1) as log,
        (run / run_folder.METRICS).open("a", encoding="utf-8", buffering=1) as metrics,
    ):

        def record(line: str) -> None:
            log.write(line)
            if event := parse_event(line):
                metrics.write(json.dumps(event) + "\n")
                # Ctrl-C also ends a `tee` that reads our output, just when the trainer is about to save.
                # rich turns that broken pipe into SystemExit.
                with contextlib.suppress(OSError, SystemExit):
                    on_event(event)

        log.write(f"$ {plan.command}\n")
        try:
            return _run_trainers(plan, record)
        except UserError as error:
            kept = " The last checkpoint is intact." if (run / run_folder.CHECKPOINTS["last"]).exists() else ""
            raise type(error)(f"{error}{kept} See {run / run_folder.LOG}.") from None
        finally:
            # fairseq's crash.pt has no place in the data, so nothing can resume from it.
            for leftover in (*run.glob("*.pt*.tmp"), run / "crash.pt"):
                leftover.unlink(missing_ok=True)


def _follow(plan: Plan) -> Outcome:
    """Any machine but the first only runs its trainers."""
    if plan.resume and (limit := plan.limit_reached(plan.resume)):
        return Outcome(None, limit, trained=False)
    return Outcome(None, None, signal=_run_trainers(plan, lambda line: None))


def train(plan: Plan, on_event: Callable[[Event], None] = lambda event: None) -> Outcome:
    """Start or resume the run, and call `on_event` with each line of its metrics."""
    run = plan.config.out
    if not plan.layout.leads:
        return _follow(plan)
    if is_vacant(run):
        _create(plan)
    with run_folder.lock(run, "casctl train"):
        saved = run_folder.latest(run)
        stored = read_manifest(run, RunManifest)
        moved_on = (saved and saved.updates) != (plan.resume and plan.resume.updates)
        if moved_on or stored.arch != plan.manifest.arch or stored.vocabulary != plan.manifest.vocabulary:
            raise UserError(f"Another `casctl train` has just changed {run}. Run this command again.")
        if saved:
            run_folder.finish_saving(saved)
        if saved and (limit := plan.limit_reached(saved)):
            check_divergence(run)
            return Outcome(saved, limit, trained=False)
        _record_start(plan)
        try:
            stopped_by = _run_and_record(plan, on_event)
        except UserError:
            # New flags that fail before the next checkpoint must not haunt every later resume.
            if saved and (after := run_folder.latest(run)) and after.updates == saved.updates:
                write_manifest(run, dataclasses.replace(read_manifest(run, RunManifest), flags=stored.flags))
            raise
        saved = run_folder.latest(run)
        if not saved and not stopped_by:
            raise UserError(f"fairseq-train ended before it saved anything. See {run / run_folder.LOG} for the reason.")
        if not stopped_by:
            check_divergence(run)
        limit = plan.limit_reached(saved) if saved else None
        if saved and not limit and saved.task_state.get("interrupted"):  # the signal may have gone to another machine
            stopped_by = stopped_by or signal.SIGTERM
        return Outcome(saved, limit, signal=stopped_by)
