"""casctl's own processes: launching, signals, failures, and translating on several devices."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import cas_lstm_plugins
from cas_lstm_plugins import UserError
from cas_lstm_plugins.files import sha256
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.training import programs
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.layout import Layout, Machines, batch_limit, batch_settings
from cas_lstm_plugins.training.plan import plan_training
from tests.helpers.gpu_mocks import H100, pretend_gpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's signals and loopback")


@pytest.fixture
def start(pytestconfig, data):
    """Starts `casctl train` on a run. Nothing that it starts may be alive when the test ends."""
    started, root = [], pytestconfig.rootpath
    own = {"PYTHONPATH": f"{root}:{root / 'cli'}", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def start(run, *words, **options):
        command = [sys.executable, "-m", "casctl", "train", data, "--arch", "cas_lstm_tiny", "--out", run, *words]
        options |= {"env": os.environ | own, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append((subprocess.Popen(list(map(str, command)), **options), str(run)))
        return started[-1][0]

    yield start
    runs = {run for _, run in started}
    found = [own for own in psutil.process_iter(["cmdline"]) if runs & set(own.info["cmdline"] or ())]
    left = psutil.wait_procs(found, timeout=10)[1]
    for process in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert not left


@pytest.fixture
def copy(raw_run, tmp_path):
    return shutil.copytree(raw_run, tmp_path / "run")


def wait_until_training(run, launcher):
    while '"train"' not in (run / "metrics.jsonl").read_text():
        assert launcher.poll() is None, launcher.stderr.read()
        time.sleep(0.05)


@pytest.fixture
def meeting():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{probe.getsockname()[1]}", "--max-updates", 5000]


@pytest.mark.slow
def test_machines_that_disagree_are_refused(start, copy, meeting):
    machines = [start(copy, *meeting, "--node-rank", rank, "--global-batch", 800 * (1 + rank)) for rank in (0, 1)]
    for machine in machines:
        assert machine.wait(120) == 1 and "different batches" in machine.stderr.read()


@pytest.mark.slow
def test_two_machines_train_one_model_and_a_signal_to_the_second_stops_both(start, copy, meeting):
    before = run_folder.latest(copy).best
    first, second = (start(copy, *meeting, "--node-rank", rank) for rank in (0, 1))
    wait_until_training(copy, first)
    second.terminate()
    assert [first.wait(120), second.wait(120)] == [128 + signal.SIGTERM] * 2, first.stderr.read()
    saved = run_folder.latest(copy)
    assert 10 <= saved.updates < 5000 and saved.config["distributed_training"]["distributed_world_size"] == 2
    assert saved.best < before and f"{saved.updates:,} updates" in first.stdout.read()


def test_a_rank_that_dies_ends_the_run_with_its_cause(start, copy):
    launcher = start(copy, "--processes", 2, "--max-updates", 5000)
    wait_until_training(copy, launcher)
    [torchrun] = psutil.Process(launcher.pid).children()
    next(child for child in torchrun.children() if child.environ()["RANK"] == "1").kill()
    assert launcher.wait(120) == 1 and "Rank 1 was stopped by SIGKILL" in launcher.stderr.read()
    assert run_folder.latest(copy).updates >= 2


@pytest.mark.slow
def test_a_sigterm_to_every_process_saves_the_run_despite_loader_workers(start, copy):
    launcher = start(copy, "--max-updates", 5000, "--", "--num-workers", 1, start_new_session=True)
    wait_until_training(copy, launcher)
    assert len(psutil.Process(launcher.pid).children(recursive=True)) > 1
    os.killpg(launcher.pid, signal.SIGTERM)  # as Slurm does
    assert launcher.wait(120) == 128 + signal.SIGTERM, launcher.stderr.read()
    saved = run_folder.latest(copy)
    assert saved.updates >= 10 and saved.task_state["interrupted"]
    assert run_folder.read_metrics(copy)[-2]["event"] == "valid"


def test_ranks_that_ignore_sigterm_are_ended_and_not_blamed():
    rank = 'trap "" TERM; if [ $RANK = 1 ]; then sleep 1; exit 3; fi; exec sleep 1000'
    options = [*Layout(Machines(), processes=2).torchrun_options(), "--no-python", "sh", "-c", rank]
    environment = os.environ | {programs.PARENT: str(os.getpid())}
    done = subprocess.run([*programs.command("launcher"), *options], env=environment, capture_output=True, text=True)
    assert done.stderr.endswith("rank 1 ended with status 3\n")


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint(start, copy):
    before, most = sha256(copy / "checkpoint_last.pt"), (copy / "checkpoint_last.pt").stat().st_size // 2
    launcher = start(
        copy, "--max-updates", 3, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    )
    assert launcher.wait(200) == 1 and "the disk is full" in launcher.stderr.read()
    assert sha256(copy / "checkpoint_last.pt") == before and not list(copy.glob("*.tmp"))


@pytest.mark.parametrize(
    ("arch", "global_batch", "gpus", "expected"),
    [
        ("cas_lstm_wmt_en_de", None, 1, (4000, 8, 1)),
        ("cas_lstm_wmt_en_de", None, 8, (4000, 1, 1)),
        ("cas_lstm_wmt_en_de", None, 6, (4000, 4, 3)),
        ("cas_lstm_wmt_en_de", 10_000, 2, (3333, 3, 2)),
        ("cas_lstm_tiny", None, 4, (800, 1, 4)),
        ("mogrifier_lm_tiny", 30, 5, (6, 1, 1)),
    ],
)
def test_all_gpus_share_the_same_global_batch(monkeypatch, data, lm_data, tmp_path, arch, global_batch, gpus, expected):
    pretend_gpus(monkeypatch, [H100] * gpus)
    small = [] if "lm" in arch else [f"--{side}-hidden-size=4" for side in ("encoder", "decoder")]
    request = TrainConfig(
        data=lm_data if "lm" in arch else data, arch=arch, out=tmp_path, global_batch=global_batch, fairseq_flags=small
    )
    plan = plan_training(request)
    assert (plan.args.max_tokens or plan.args.batch_size, *plan.args.update_freq, plan.args.batch_pieces) == expected
    assert plan.args.distributed_world_size == gpus and plan.command.startswith(
        "torchrun" if gpus > 1 else "fairseq-train"
    )
    assert "--batch-pieces" not in plan.manifest.flags
    _, whole, _, *smaller = plan.smaller_batches.split()
    advised = plan_training(
        TrainConfig(data=request.data, arch=arch, out=tmp_path, global_batch=int(whole), fairseq_flags=small + smaller)
    )
    assert advised.smaller_batches.split()[1] == whole and batch_limit(advised.args) < batch_limit(plan.args)


@pytest.mark.parametrize("name", ["max_tokens", "batch_size"])
def test_a_resumed_run_splits_its_global_batch_as_before(name):
    for global_batch in range(1, 300):
        args = Namespace(**{"max_tokens": None, "batch_size": None, name: 24}, update_freq=[2])
        first = batch_settings(global_batch, args)
        assert first[name] <= 24 and 0 <= global_batch - first[name] * first["update_freq"] < first["update_freq"]
        assert (
            batch_settings(global_batch, Namespace(**vars(args) | first | {"update_freq": [first["update_freq"]]}))
            == first
        )


def test_refusals(monkeypatch, data, raw_run, tmp_path):
    def plan(out=tmp_path, flags=(), **options):
        return plan_training(TrainConfig(data=data, arch="cas_lstm_tiny", out=out, fairseq_flags=flags, **options))

    pretend_gpus(monkeypatch, [H100] * 2)
    attempts = {
        "2 GPUs are visible": lambda: plan(machines=Machines(3)),
        "--precision bf16 or fp32": lambda: plan(flags=["--cpu"], precision="fp16"),
        "Did you mean 'bf16'": lambda: plan(precision="bfloat16"),
        "trained with --precision fp32": lambda: plan(raw_run, precision="bf16"),
        "Use --processes": lambda: plan(flags=["--distributed-world-size", "2"]),
        "Give one of them": lambda: plan(flags=["--update-freq", "2"], global_batch=9),
        "needs --node-rank": lambda: Machines(nnodes=2),
        "HOST:PORT": lambda: Machines(1, 2, 0, "node1"),
    }
    for message, attempt in attempts.items():
        with pytest.raises(UserError, match=message):
            attempt()


def test_translation_over_two_devices_keeps_the_order(run, corpus):
    lines = [*corpus["test"][0].read_text(encoding="utf-8").splitlines(), "", "der Hund"]
    with ThreadPoolExecutor(1) as thread:  # the workers must outlive it
        spread, alone = thread.submit(cas_lstm_plugins.load, run, device="cpu,cpu").result(), cas_lstm_plugins.load(run)
    assert spread.translate(lines) == alone.translate(lines) and len(set(alone.translate(lines))) > 30
    assert spread.translate(lines[-1:]) == alone.translate(lines[-1:])
    sampling = {"sample": True, "temperature": 2, "seed": 1}
    assert spread.align(lines[-5:], **sampling) == alone.align(lines[-5:], **sampling)
    next(child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())).kill()
    for _ in range(2):
        with pytest.raises(UserError, match="has died"):
            spread.translate(lines)


@pytest.mark.parametrize(
    ("status", "state", "requeued"), [(0, "RUNNING", 0), (1, "RUNNING", 0), (143, "RUNNING", 1), (143, "COMPLETING", 0)]
)
def test_the_slurm_template_requeues_only_a_run_that_ran_out_of_time(pytestconfig, tmp_path, status, state, requeued):
    signalled = 'trap "sleep 0.2; exit 143" TERM; sleep 0.2; kill $PPID; while :; do sleep 0.05; done'
    stand_ins = {
        "scontrol": f'if [ "$1" = show ]; then printf "first\\nsecond\\n"; else echo "$@" >> {tmp_path}/calls; fi',
        "squeue": f"echo {state}",
        "srun": f'echo "$2" > {tmp_path}/cpus; shift 2; SLURM_NODEID=0 exec "$@"',
        "casctl": f'printf "%s|" "$@" >> {tmp_path}/calls; {signalled if status == 143 else f"exit {status}"}',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_NNODES": "2",
        "SLURM_CPUS_PER_TASK": "24",
        "SLURM_JOB_NODELIST": "x",
    }
    done = subprocess.run(["bash", pytestconfig.rootpath / "recipes/train.sbatch", "my data", "--out", "run"], env=job)
    expected = "train|--nnodes|2|--node-rank|0|--rdzv-endpoint|first:20007|--rdzv-id|7|my data|--out|run|"
    assert done.returncode == status % 143 and (tmp_path / "calls").read_text() == expected + "requeue 7\n" * requeued
    assert (tmp_path / "cpus").read_text() == "--cpus-per-task=24\n"
