"""Running parts of the check in processes of their own, so that a crash or a hang costs only that part."""

import json
import multiprocessing
import os
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cas_lstm_plugins.processes import end_with_parent

OUT_OF_TIME = "out of time"


@dataclass(frozen=True)
class Job:
    """A call of `function(*arguments)`, which may yield results as pairs of a name and a JSON value."""

    name: str
    function: Callable[..., Iterable[tuple[str, Any]] | None]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """How a job ended. What it had yielded by then is kept, even if it failed."""

    name: str
    failure: str | None
    results: dict[str, Any]
    seconds: float


def _work(job: Job, gpus: str, log: Path, results: Path) -> None:
    end_with_parent()
    os.environ.update(CUDA_VISIBLE_DEVICES=gpus, OMP_NUM_THREADS="1")
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with results.open("w", encoding="utf-8", buffering=1) as file:
        for result in job.function(*job.arguments) or ():
            file.write(json.dumps(result) + "\n")


def _run(job: Job, gpus: str, logs: Path, deadline: float) -> Outcome:
    started = time.monotonic()
    if started >= deadline:
        return Outcome(job.name, failure=OUT_OF_TIME, results={}, seconds=0)
    stem = "-".join(job.name.replace(",", "").split())
    log = logs / f"{stem}.log"
    results = logs / f"{stem}.jsonl"
    results.write_text("")
    process = multiprocessing.get_context("spawn").Process(target=_work, args=(job, gpus, log, results))
    process.start()
    process.join(deadline - started)
    failure = None
    if process.is_alive():
        process.kill()
        process.join()
        failure = OUT_OF_TIME
    elif process.exitcode:
        failure = f"failed with status {process.exitcode}; see {log}"
    found = dict(map(json.loads, results.read_text(encoding="utf-8").splitlines()))
    return Outcome(job.name, failure=failure, results=found, seconds=time.monotonic() - started)


def run_jobs(jobs: Sequence[Job], logs: Path, deadline: float, lanes: Sequence[str] = ("",)) -> list[Outcome]:
    """Start the jobs in order, and kill those that still run at `deadline`, a time of `time.monotonic`.

    Each lane runs one job at a time, with the GPUs that it names as CUDA_VISIBLE_DEVICES does.
    """
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for lane in lanes:
        free.put(lane)

    def run_in_a_free_lane(job: Job) -> Outcome:
        lane = free.get()
        try:
            return _run(job, lane, logs, deadline)
        finally:
            free.put(lane)

    logs.mkdir(parents=True, exist_ok=True)
    pool = ThreadPoolExecutor(len(lanes))
    try:
        return list(pool.map(run_in_a_free_lane, jobs))
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no more
