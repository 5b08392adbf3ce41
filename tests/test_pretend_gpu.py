"""Training, and every use of a model, on a pretend GPU. `recipes/gpu_check.sh` is the check for a real one."""

import dataclasses
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cas_lstm_plugins.plugin import replay
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training
from tests.cli.test_without_fairseq import stored, use_everything  # noqa: F401 (a fixture)
from tests.helpers import trainers
from tests.helpers.pretend_gpu import WrongDeviceError, pretend_gpu, pretend_gpu_for_good

NUMBER = re.compile(r"-?\d+\.\d+(?:e[-+]?\d+)?")
FEW_TOKENS = "--max-tokens 100 --max-valid-steps 1"


@pytest.mark.parametrize(
    ("fault", "only_in_a_graph"),
    [
        (lambda x: x + torch.ones(3), False),
        (lambda x: torch.cat([x[:1] * 2, torch.ones(3)]), False),
        (lambda x: torch.ones(3)[x.long()], False),
        (lambda x: x.exp().numpy(), False),
        (lambda x: x.multinomial(1, generator=torch.Generator()), False),
        (lambda x: x.sum().item(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x.cpu(), True),
        (lambda x: x.new_tensor([1.0]), True),
    ],
)
def test_the_device_refuses_what_a_real_one_would(fault, only_in_a_graph):
    with pretend_gpu() as gpu:
        x = torch.ones(3, device="cuda")
        assert x.is_cuda and (x * torch.tensor(2)).device.type == "cuda" and x.cpu().numpy().sum() == 3
        if only_in_a_graph:
            fault(x)
            gpu.capturing = True
        with pytest.raises(WrongDeviceError):
            fault(x)


def test_replay_allows_tf32_the_error_of_float16(monkeypatch):
    with pretend_gpu():
        weight = torch.ones(1, device="cuda")
        in_float32 = replay._tolerance(weight)
        monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(allow_tf32=True))
        assert replay._tolerance(weight) == replay._tolerance(weight.half()) > in_float32
        assert replay._tolerance(weight.cpu()) == in_float32


@pytest.mark.usefixtures("stored")
def test_every_use_of_a_model_gives_what_it_gives_on_the_cpu():
    expected = use_everything()
    with pretend_gpu() as gpu:
        found = use_everything()
    assert gpu.calls > 1000
    for use in expected:
        ours, theirs = json.dumps(found[use]), json.dumps(expected[use])
        assert NUMBER.split(ours) == NUMBER.split(theirs), use
        numbers = [list(map(float, NUMBER.findall(text))) for text in (ours, theirs)]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-3, abs=1e-3), use


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize(
    ("data", "arch", "precision", "flags"),
    [
        ("cas-lstm", "cas_lstm_tiny", "bf16", FEW_TOKENS),
        ("cas-lstm", "stack_transformer_tiny", "tf32", FEW_TOKENS),
        ("words", "stack_transformer_lm_tiny", "fp32", f"{FEW_TOKENS} --stack superposition"),
        ("words", "stack_rnn_lm_cfl", "fp32", f"{FEW_TOKENS} --batch-size 2"),
        ("mogrifier", "mogrifier_lm_tiny", "fp32", "--tokens-per-sample 5 --max-valid-steps 1 --average-after 1"),
        ("classifier", "cas_classifier_tiny", "fp32", "--max-valid-steps 1"),
        ("classifier", "cas_classifier_small", "fp32", "--max-valid-steps 1"),
        ("words", "stack_transformer_lm_small", "bf16", f"{FEW_TOKENS} --stack none --decoder-layers 1"),
    ],
    ids=lambda value: value.partition(" ")[0],
)
def test_a_run_trains_with_replay_validates_and_resumes(data, arch, precision, flags, lm_data, tmp_path):
    config = TrainConfig(
        data=lm_data if data == "words" else Path(data, "data").absolute(),
        arch=arch,
        out=tmp_path / "run",
        precision=precision,
        fairseq_flags=flags.split(),
    )
    plans = [plan_training(dataclasses.replace(config, max_updates=updates)) for updates in (2, 3)]
    for plan in plans:
        log = trainers.train(plan, setup=pretend_gpu_for_good)
    assert "back end: torch" in log  # and not the Triton that failed its check
    assert len(re.findall(r"replay runs for \w+ in \w+ on cuda:0", log)) == 2
    assert re.search(r"Loaded checkpoint .* @ 2 updates", log) and "@ 3 updates" in log
