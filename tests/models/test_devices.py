"""Every model on the meta device, which stands in for a GPU: it is not the default, and the host cannot read it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.ops.stack import KINDS

aten = torch.ops.aten
LENGTHS = [5, 3, 2]
# These take tensors from the host on a GPU too.
MIXING = {aten.copy_.default, aten._pack_padded_sequence.default}


class Elsewhere(TorchDispatchMode):
    """Refuses operations on tensors of two devices. Counts the host's reads, and makes up their answers."""

    reads = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        devices = {one.device.type for one in tensors if one.dim() or one.is_meta}
        assert len(devices) < 2 or operation in MIXING, f"{operation} mixes devices"
        if operation is aten._local_scalar_dense.default and args[0].is_meta:
            self.reads += 1
            return False
        if operation is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.reads += 1
            return torch.tensor(LENGTHS)
        if operation is aten._pack_padded_sequence.default:  # it has no meta kernel
            packed, sizes = operation(torch.empty_like(args[0], device="cpu"), *args[1:])
            return packed.to(args[0].device), sizes
        return operation(*args, **kwargs)


CASES = [
    ("cas_lstm_tiny", {}),
    ("cas_lstm_tiny", {"mogrifier_rounds": 3, "mogrifier_rank": 2, "cas_lambda": "trainable", "residual": True}),
    ("cas_lstm_tiny", {"encoder_cell": "lstm", "decoder_cell": "lstm"}),
    ("mogrifier_lm_tiny", {"softmaxes": 2, "state_dropout": 0.1, "cell": "cas", "cas_lambda": "peephole"}),
    ("mogrifier_lm_tiny", {"mogrifier_variant": "mlstm"}),
    ("mogrifier_reverse_copy", {"parameter_budget": "20k"}),
    *(("cas_classifier_tiny", {"pooling": pooling}) for pooling in ("max", "mean", "last")),
    *(
        (arch, {"stack": stack})
        for arch in ("stack_transformer_tiny", "stack_transformer_lm_tiny", "stack_rnn_lm_cfl")
        for stack in ("none", *KINDS)
    ),
]


@pytest.fixture(autouse=True)
def _portable(monkeypatch):
    monkeypatch.delenv("CAS_BACKEND", raising=False)


def test_the_cases_cover_every_model():
    assert {ARCHITECTURES[arch].model for arch, _ in CASES} == {one.model for one in ARCHITECTURES.values()}


@pytest.mark.parametrize(("arch", "options"), CASES, ids=str)
def test_no_model_makes_a_tensor_on_another_device(build, arch, options):
    model = build(arch, task={"labels": "ab", "sides": 1}, **options).to("meta")
    tokens = torch.empty(len(LENGTHS), max(LENGTHS), dtype=torch.long, device="meta")
    with Elsewhere():
        if hasattr(model, "encoder"):
            logits = model(tokens, tokens)
        else:
            logits = model(tokens) if hasattr(model, "decoder") else model(tokens[:, None])
        logits.sum().backward()
        assert all(weight.grad.is_meta for weight in model.parameters())
        if not hasattr(model, "decoder"):
            return
        with torch.no_grad():  # two steps of a beam search
            source = model.eval().encoder(tokens) if hasattr(model, "encoder") else None
            stepper = model.eval().decoder.stepper(len(tokens))
            state = stepper.start(len(tokens), source)
            for _ in range(2):
                assert stepper.logits(state.step(tokens[:, 0])).is_meta
                state.reorder(tokens[:, 0])
                state.keep_sources(tokens[:, 0])


def test_a_stray_tensor_is_noticed():
    with Elsewhere(), pytest.raises(AssertionError, match="mixes devices"):
        torch.empty(3, device="meta").index_select(0, torch.arange(2))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("padded", [False, True])
def test_a_stack_waits_for_its_device_once(kind, padded):
    layer, x = StackAttention(8, kind, heads=2, device="meta"), torch.empty(3, 5, 8, device="meta")
    with Elsewhere() as device:
        layer(x, x[..., 0] > 0 if padded else None).sum().backward()
    assert device.reads == 1
