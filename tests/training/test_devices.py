"""Which GPUs are used, and in which precision, on machines that are made up."""

import dataclasses
import itertools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from cas_lstm_plugins import UserError, devices, doctor
from cas_lstm_plugins.experiments.sweep import Sweep, commands
from cas_lstm_plugins.experiments.sweep import _current_manifest as sweep_manifest
from cas_lstm_plugins.experiments.workers import assign_devices
from cas_lstm_plugins.ops import graphs
from cas_lstm_plugins.ops.fast_paths import FAST_PATHS, Comparison
from cas_lstm_plugins.storage.manifest import write_manifest
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training
from tests.helpers.gpu_mocks import H100, T4, V100, pretend_gpus


@pytest.fixture
def config(data, tmp_path):
    return TrainConfig(data=data, arch="cas_lstm_tiny", out=tmp_path / "run")


@pytest.fixture
def plan(config):
    return lambda **changes: plan_training(dataclasses.replace(config, **changes))


@pytest.fixture(autouse=True)
def _forget_warnings():
    devices._warn_once.cache_clear()


def device_finding():
    return next(finding for finding in itertools.islice(doctor.diagnose(), 2) if finding.name == "device")


def test_with_a_driver_that_is_too_old_everything_runs_on_the_cpu_and_says_why_once(monkeypatch, plan, caplog):
    pretend_gpus(monkeypatch, [H100, H100], driver_works=False)
    planned = plan()
    assert planned.layout.ranks == 1 and "nccl" not in planned.words
    assert planned.layout.environment(4)["CUDA_VISIBLE_DEVICES"] == ""
    assert [share.environment["CUDA_VISIBLE_DEVICES"] for share in assign_devices(None, cpu=False)] == [""]
    assert devices.default_device() == "cpu"
    [warning] = caplog.messages
    assert "Update the driver" in warning and "the CPU is used" in warning
    finding = device_finding()
    assert not finding.ok and "CUDA 13.0" in finding.detail and "Update the driver" in finding.detail


def test_a_card_that_torch_has_no_kernels_for_is_left_out(monkeypatch, plan):
    pretend_gpus(monkeypatch, [V100, T4, H100])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,GPU-1a")
    layout = plan().layout
    assert layout.ranks == 2 and layout.environment(4)["CUDA_VISIBLE_DEVICES"] == "3,GPU-1a"
    assert devices.default_device() == "cuda:1"
    assert "V100 is an sm_70 card, and this torch has kernels only from sm_75 on" in device_finding().detail


def test_a_cpu_build_beside_a_driver_is_named_unless_the_gpus_are_hidden(monkeypatch, tmp_path):
    pretend_gpus(monkeypatch, [])
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path)
    assert "torch is a CPU build" in devices.find_gpus().problem
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.find_gpus() == devices.GPUs()


def test_a_cpu_run_neither_looks_at_the_gpus_nor_shows_them_to_its_trainers(monkeypatch, plan):
    pretend_gpus(monkeypatch, [H100, H100])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("this starts the driver"))
    planned = plan(fairseq_flags=["--cpu"], precision="auto")
    assert planned.layout.environment(4)["CUDA_VISIBLE_DEVICES"] == "" and not planned.args.tf32


@pytest.mark.parametrize(("cards", "tf32"), [([H100], True), ([H100, T4], False), ([], False)])
def test_auto_is_tf32_only_where_every_card_has_it(monkeypatch, plan, cards, tf32):
    pretend_gpus(monkeypatch, cards)
    planned = plan(precision="auto")
    assert planned.args.tf32 == tf32 and ("--tf32" in planned.manifest.flags) == tf32


@pytest.mark.parametrize(("cards", "bf16"), [([H100] * 8, True), ([T4], False)])
@pytest.mark.parametrize("arch", ["cas_lstm_wmt_en_de", "stack_transformer_base"])
def test_auto_is_bf16_for_the_wmt_models_where_the_cards_have_it(monkeypatch, plan, arch, cards, bf16):
    pretend_gpus(monkeypatch, cards)
    args = plan(arch=arch, precision="auto").args
    assert (args.bf16, args.tf32, args.fp16) == (bf16, False, False)


def test_ranks_compile_into_a_private_folder_on_their_own_machine(monkeypatch, plan, tmp_path):
    pretend_gpus(monkeypatch, [H100, H100])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("TRITON_HOME", raising=False)
    layout = plan().layout

    def home():
        return Path(layout.environment(4)["TRITON_HOME"])

    first = home()
    assert first.parent == tmp_path and home() == first  # a second start finds its kernels
    first.chmod(0o777)
    assert home() != first and not home().stat().st_mode & 0o077
    monkeypatch.setenv("TRITON_HOME", "mine")
    assert home() == Path("mine")


def test_a_run_that_has_begun_keeps_its_precision_under_auto_and_may_be_moved_to_tf32(monkeypatch, plan, raw_run):
    pretend_gpus(monkeypatch, [H100])
    assert not plan(out=raw_run, precision="auto").args.tf32
    assert plan(out=raw_run, precision="tf32").args.tf32


@pytest.mark.parametrize(("began_in", "expected"), [(None, []), ("bf16", ["--bf16"]), ("tf32", ["--tf32"])])
def test_a_sweep_that_has_begun_keeps_its_precision_under_auto(monkeypatch, config, began_in, expected):
    def sweep(precision):
        return Sweep(base=dataclasses.replace(config, precision=precision), models={"cas": []}, seeds=1)

    def precision_flags():
        [command] = commands(sweep("auto"), jobs=None)
        return [word for word in command.split() if word in ("--tf32", "--bf16")]

    pretend_gpus(monkeypatch, [H100])
    manifest = sweep_manifest(sweep(began_in))
    config.out.mkdir()
    write_manifest(config.out, manifest)
    assert precision_flags() == expected
    shutil.rmtree(config.out)
    assert precision_flags() == ["--tf32"]


def test_bf16_is_refused_on_a_card_without_it(monkeypatch, plan):
    pretend_gpus(monkeypatch, [T4])
    with pytest.raises(UserError, match="no bf16 arithmetic"):
        plan(precision="bf16")


def test_doctor_tries_every_fast_path_on_a_gpu():
    names = [name for name, _ in doctor._fast_path_checks("cuda:0", has_triton=True)]
    assert sorted(names) == sorted(f"{path}, cuda:0" for path in FAST_PATHS)


def test_doctor_reports_a_fast_path_that_agrees_differs_fails_or_is_off(monkeypatch):
    assert "3.0 times" in doctor._check_fast_path("replay", lambda: Comparison(1e-7, 1e-4, 3.0))
    with pytest.raises(RuntimeError, match=r"differs from the plain path by nan.*CAS_DISABLE=replay"):
        doctor._check_fast_path("replay", lambda: Comparison(float("nan"), 1e-4))
    with pytest.raises(RuntimeError, match=r"failed with ZeroDivisionError.*CAS_DISABLE=replay"):
        doctor._check_fast_path("replay", lambda: 1 / 0)
    monkeypatch.setenv("CAS_DISABLE", "replay")
    assert "turned off" in doctor._check_fast_path("replay", lambda: 1 / 0)


@pytest.mark.parametrize("reads_new_inputs", [True, False])
def test_doctors_replay_check_notices_a_graph_that_gives_its_first_result_again(monkeypatch, reads_new_inputs):
    class Recorder:
        def __init__(self, device):
            pass

        def capture(self, work):
            first = work()
            return work if reads_new_inputs else lambda: first

    monkeypatch.setattr(graphs, "GraphRecorder", Recorder)
    comparison = doctor._compare_replay(torch.device("cpu"))
    assert (comparison.error <= comparison.tolerance) == reads_new_inputs


@pytest.mark.slow
@pytest.mark.parametrize("compare", [doctor._compare_persistent_scan, doctor._compare_spread_stack])
def test_doctors_kernel_checks_pass_under_the_interpreter(compare, device):
    comparison = compare(device)
    assert comparison.error <= comparison.tolerance
