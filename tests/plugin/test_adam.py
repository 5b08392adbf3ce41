"""`cas_adam` against fairseq's Adam, and `cas_muon` against torch's Muon."""

import copy
import io
import logging

import pytest
import torch
from fairseq.optim.adam import FairseqAdam
from fairseq.optim.fp16_optimizer import FP16Optimizer
from omegaconf import OmegaConf
from torch.testing import assert_close

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.optim import adam, muon
from cas_lstm_plugins.plugin.patches import hooks

pytestmark = pytest.mark.filterwarnings("ignore:amp_C")


@pytest.fixture(autouse=True)
def _first_use():
    adam.FUSED_OPTIMIZER.reset()
    yield
    adam.FUSED_OPTIMIZER.reset()


def config(**options):
    return adam.AdamConfig(**{"lr": [0.1], "tpu": False, "adam_betas": "(0.9, 0.98)", "adam_eps": 0.01} | options)


def new_weights(dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in ((5, 7), (3,), (33,))]


def train(optimizer, weights, updates=range(6), clip=1.5):
    """As fairseq's trainer does it. The second weight has no gradient in some updates, and only some are clipped."""
    norms = []
    for update in updates:
        torch.manual_seed(update)
        optimizer.zero_grad()
        used = weights if update % 3 else weights[::2]
        optimizer.backward(sum((weight * torch.randn_like(weight)).sum() for weight in used))
        optimizer.multiply_grads(1 / (1 + 2 * update))
        norms.append(optimizer.clip_grad_norm(clip))
        optimizer.step()
    return torch.stack(norms)


@pytest.mark.parametrize("clip", [0.0, 1.5])
@pytest.mark.parametrize("options", [{}, {"adam_betas": "(0.0, 0.999)"}, {"weight_decay": 0.1, "adam_eps": 1e-8}])
def test_the_updates_are_fairseqs(options, clip):
    weights, expected = new_weights(), new_weights()
    ours, stock = adam.CASAdam(config(**options), weights), FairseqAdam(config(**options), expected)
    norms = train(ours, weights, clip=clip)
    assert ours.is_fused and norms.min() < 1.5 < norms.max()
    assert_close(norms, train(stock, expected, clip=clip))
    assert_close(weights, expected)
    assert_close(ours.optimizer.state_dict()["state"], stock.state_dict()["state"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_updates_are_fairseqs_under_half_precision(dtype):
    common = {"fp16_scale_window": 2, "fp16_init_scale": 8, "fp16_scale_tolerance": 0, "min_loss_scale": 1e-4}
    common |= {"threshold_loss_scale": None, "bf16": dtype == torch.bfloat16}
    hooks.install()
    results = []
    for kind in (adam.CASAdam, FairseqAdam):
        weights = new_weights(dtype)
        masters = FP16Optimizer.build_fp32_params(None, weights, flatten=False)
        cfg = OmegaConf.create({"optimizer": {}, "common": common})
        optimizer = FP16Optimizer(cfg, weights, kind(config(), masters), masters)
        results.append((train(optimizer, weights), masters, weights))
    assert_close(*results)


@pytest.mark.parametrize("beta1", [0.0, 0.9])
def test_a_resume_is_exact_and_a_needless_moment_is_not_saved(beta1):
    options, weights = config(adam_betas=f"({beta1}, 0.999)"), new_weights()
    optimizer = adam.CASAdam(options, weights)
    train(optimizer, weights, range(3))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert ("exp_avg" in saved["state"][0]) == (beta1 > 0)
    copies = copy.deepcopy(weights)
    resumed = adam.CASAdam(options, copies)
    resumed.load_state_dict(saved)
    assert_close(train(resumed, copies, range(3, 6)), train(optimizer, weights, range(3, 6)), atol=0, rtol=0)
    assert_close(copies, weights, atol=0, rtol=0)


def refuse(*arguments, **options):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("cause", ["CAS_DISABLE", "failed", "disagreed", "bfloat16"])
def test_fairseqs_code_runs_where_the_kernel_cannot(monkeypatch, caplog, cause):
    caplog.set_level(logging.INFO)
    kernel = torch._fused_adamw_
    if cause == "CAS_DISABLE":
        monkeypatch.setenv("CAS_DISABLE", "fused-optimizer")
    elif cause == "failed":
        monkeypatch.setattr(torch, "_fused_adamw_", refuse)
    elif cause == "disagreed":
        monkeypatch.setattr(torch, "_fused_adamw_", lambda *lists, grad_scale, **options: kernel(*lists, **options))
    dtype = torch.bfloat16 if cause == "bfloat16" else torch.float32
    weights, expected = new_weights(dtype), new_weights(dtype)
    train(adam.CASAdam(config(), weights), weights)
    train(FairseqAdam(config(), expected), expected)
    assert_close(weights, expected, atol=0, rtol=0)
    assert cause == "bfloat16" or cause in caplog.text


def test_half_precision_moments_are_refused():
    with pytest.raises(UserError, match="--optimizer adam"):
        adam.CASAdam(config(fp16_adam_stats=True), new_weights())


@pytest.mark.parametrize("disabled", ["", "fused-optimizer"])
def test_embeddings_learn_as_they_would_at_a_higher_rate(monkeypatch, disabled):
    monkeypatch.setenv("CAS_DISABLE", disabled)
    weights, slow, fast = new_weights(), new_weights(), new_weights()
    weights[0].param_group = "embeddings"
    optimizer = adam.CASAdam(config(embedding_lr_factor=3, weight_decay=0.1), weights)
    train(optimizer, weights)
    train(FairseqAdam(config(weight_decay=0.1), slow), slow)
    train(FairseqAdam(config(weight_decay=0.1, lr=[0.3]), fast), fast)
    assert_close(weights, [fast[0], *slow[1:]])
    assert optimizer.get_lr() == 0.1 and not optimizer.supports_flat_params


def mixed_weights():
    """Two hidden matrices that lie and one that stands, an embedding, a thin matrix and a bias."""
    torch.manual_seed(0)
    weights = [torch.randn(shape).requires_grad_() for shape in ((64, 96), (96, 64), (64, 96), (80, 64), (3, 64), 5)]
    weights[3].param_group = "embeddings"
    return weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("disabled", ["", "fused-optimizer"])
def test_muon_is_torchs_for_hidden_matrices_and_adam_for_the_rest(monkeypatch, dtype, disabled):
    monkeypatch.setenv("CAS_DISABLE", disabled)
    monkeypatch.setattr(muon, "_product_dtype", lambda weight: dtype)
    weights, expected, start = mixed_weights(), mixed_weights(), mixed_weights()
    train(muon.CASMuon(config(weight_decay=0.1), weights), weights)

    stock = FairseqAdam(config(weight_decay=0.1), expected)
    options = {"momentum": muon.MOMENTUM, "ns_steps": muon.STEPS, "adjust_lr_fn": "match_rms_adamw"}
    parts = [
        torch.optim.Muon(expected[:3], lr=0.1, weight_decay=0.1, **options),
        FairseqAdam(config(weight_decay=0.1), expected[3:]),
    ]
    stock.step = lambda: [part.step() for part in parts]
    train(stock, expected)
    assert_close(weights[3:], expected[3:])
    for ours, theirs, first in zip(weights[:3], expected, start, strict=False):
        assert (ours - theirs).norm() < 0.03 * (theirs - first).norm()  # torch's is in bfloat16


def test_muon_leaves_a_matrix_alone_whose_gradient_is_zero():
    assert not muon.orthogonalised(torch.zeros(1, 64, 64)).any()
