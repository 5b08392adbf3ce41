"""Replayed updates, with each graph replaced by a call."""

import copy
import logging
from argparse import Namespace

import pytest
import torch
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.data import Dictionary
from fairseq.distributed import ModuleProxyWrapper
from fairseq.optim.dynamic_loss_scaler import DynamicLossScaler
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.models.streaming import Memory
from cas_lstm_plugins.ops.stack import KINDS, guard
from cas_lstm_plugins.plugin import replay
from cas_lstm_plugins.plugin.criterions import ClassificationLoss, SequenceLoss
from cas_lstm_plugins.plugin.replay import PassGraphs
from cas_lstm_plugins.plugin.tasks.training import TrainingConfig, TrainingTask
from cas_lstm_plugins.text.vocabularies.subwords import PAD
from tests.helpers.called_graphs import CallRecorder, use_calls

pytestmark = pytest.mark.filterwarnings("ignore")  # torch's, about calls that fairseq makes
aten = torch.ops.aten

RECURRENT = {f"{side}_{size}": 8 for side in ("encoder", "decoder") for size in ("embed_dim", "hidden_size")}
TRANSFORMER = {"embed_dim": 8, "ffn_dim": 8, "attention_heads": 2}
CLASSIFIER = {"hidden_size": 6, "embed_dim": 5, "head_size": 7}
MODELS = {
    "cas": ("cas_lstm_tiny", RECURRENT | {"residual": True}),
    "lstm": ("cas_lstm_tiny", RECURRENT | {"encoder_cell": "lstm", "decoder_cell": "lstm", "encoder_directions": 1}),
    "streams": ("mogrifier_lm_tiny", {"hidden_size": 8, "softmaxes": 2}),
    "lstm-streams": ("mogrifier_lm_tiny", {"hidden_size": 8, "mogrifier_rounds": 0, "input_gate": "free"}),
    "reverse-copy": ("mogrifier_reverse_copy", {"hidden_size": 8, "mogrifier_rank": 2}),
    **{f"classifier-{how}": ("cas_classifier_tiny", CLASSIFIER | {"pooling": how}) for how in ("max", "mean", "last")},
    **{
        f"{name}-{stack}": (arch, sizes | {"stack": stack})
        for name, arch, sizes in (
            ("transformer", "stack_transformer_tiny", TRANSFORMER),
            ("sentences", "stack_transformer_lm_tiny", TRANSFORMER),
            ("rnn", "stack_rnn_lm_cfl", {"hidden_size": 8}),
        )
        for stack in ("none", *KINDS)
    },
    "sentences-window": ("stack_transformer_lm_tiny", TRANSFORMER | {"stack_window": 4}),
    "streams-window": ("stack_rnn_lm_stream", {"hidden_size": 8, "stack_window": 4}),
    "streams-depth": ("stack_rnn_lm_stream", {"hidden_size": 8, "stack": "superposition", "stack_depth": 3}),
}
DROPOUTS = ["dropout", *(f"{x}_dropout" for x in ("embed", "head", "input", "inter_layer", "state", "output"))]
SHAPES = [(9, 5), (3, 9), (10, 7), (9, 6)]  # rows and tokens: the first, third and fourth can share a graph


def random_tokens(rows, length, pad_left=False):
    lengths = torch.randint(1, length + 1, (rows, 1)).index_fill(0, torch.tensor(rows // 2), length)
    tokens = torch.randint(4, 20, (rows, length)).masked_fill(torch.arange(length) >= lengths, PAD)
    return tokens.flip(1) if pad_left else tokens


def random_sample(arch, rows, length, memory, window=5):
    preset = ARCHITECTURES[arch].preset
    target = random_tokens(rows, length)
    previous = target.roll(1, 1).masked_fill(target == PAD, PAD).index_fill(1, torch.tensor(0), 2)
    if preset["task"] == "cas_classification":
        inputs = {"src_tokens": random_tokens(2 * rows, length).unflatten(0, (rows, 2))}
        target = torch.randint(3, (rows,))
    elif preset["task"] == "cas_stream_lm":
        previous, target = torch.randint(4, 20, (2, 9, window))
        inputs = {"src_tokens": previous, "memory": memory}
    elif preset["task"] == "cas_sentence_lm":
        inputs = {"src_tokens": previous, "src_lengths": previous.ne(PAD).sum(1)}
    else:
        source = random_tokens(rows, length - 1, pad_left=True)
        inputs = {"src_tokens": source, "src_lengths": source.ne(PAD).sum(1), "prev_output_tokens": previous}
    return {"net_input": inputs, "target": target, "ntokens": int(target.ne(PAD).sum())}


def criterion_for(arch):
    task, preset = Namespace(target_dictionary=Dictionary()), ARCHITECTURES[arch].preset
    sentence_avg = preset.get("sentence_avg", False)
    if preset["criterion"] == "label_smoothed_cross_entropy":
        return LabelSmoothedCrossEntropyCriterion(task, sentence_avg, label_smoothing=0.1)
    if preset["criterion"] == "cross_entropy":
        return CrossEntropyCriterion(task, sentence_avg)
    loss = SequenceLoss if preset["criterion"] == "cas_sequence_loss" else ClassificationLoss
    return loss(Namespace(l2_penalty=0.1, softmax_samples=0), task)


class ScalingOptimizer:
    """What a task uses of fairseq's float16 optimiser."""

    def __init__(self):
        self.scaler = DynamicLossScaler(init_scale=4.0)

    def backward(self, loss):
        self.scaler.scale(loss).backward()


@pytest.fixture
def new_model(build_for_fairseq):
    def new_model(name, dropout=0.0, **more):
        arch, options = MODELS[name]
        rates = dict.fromkeys(DROPOUTS, dropout)
        return build_for_fairseq(arch, task={"labels": "abc", "sides": 2}, **options | rates | more).double()

    return new_model


def train(name, model, criterion=None, wrap=lambda model: model, before_batch=lambda index: None):
    """Updates of two batches and a filler each, at a changing loss scale. Returns everything that they produce."""
    arch, model = MODELS[name][0], copy.deepcopy(model)
    task, optimizer, memory = TrainingTask(TrainingConfig()), ScalingOptimizer(), Memory()
    criterion, wrapped = criterion or criterion_for(arch), wrap(model)
    results = []
    for index, shape in enumerate(SHAPES):
        before_batch(index)
        torch.manual_seed(index)
        sample = random_sample(arch, *shape, memory)
        results.append(task.train_step(sample, wrapped, criterion, optimizer, index // 2))
        if index % 2:
            filler = random_sample(arch, *shape, Memory()) | {"is_filler": True}
            results.append(task.train_step(filler, wrapped, criterion, optimizer, index // 2))
            for weight in model.parameters():
                results.append(weight.grad)
                weight.data -= 0.01 * weight.grad / optimizer.scaler.loss_scale
            model.zero_grad()
            optimizer.scaler.loss_scale *= 2
    return results, model.state_dict(), memory.states


def assert_same(found, expected):
    assert_close(found, expected, atol=2e-4, rtol=2e-4)  # fairseq's softmax is in float32


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.fixture
def calls(monkeypatch, caplog):
    """Turns replay on."""
    caplog.set_level(logging.INFO)
    return lambda recorder=None, **options: use_calls(monkeypatch.setattr, recorder or CallRecorder(), **options)


def test_the_cases_cover_every_model():
    assert {ARCHITECTURES[arch].model for arch, _ in MODELS.values()} == {one.model for one in ARCHITECTURES.values()}


@pytest.mark.parametrize("name", MODELS)
def test_replayed_updates_equal_plain_ones(new_model, calls, caplog, name):
    model = new_model(name)
    guard.counts.clear()
    expected = train(name, model)
    counts = +guard.counts
    guard.counts.clear()
    recorder = calls()
    assert_same(train(name, model), expected)
    assert "replay runs for" in caplog.text and not warnings_in(caplog)
    assert recorder.replays == 2 + 6  # the check's, and one for each batch
    assert recorder.captures <= 3
    assert +guard.counts == counts


@pytest.mark.parametrize("name", ["streams", "classifier-max", "transformer-nondeterministic"])
def test_dropout_does_not_depend_on_which_graphs_exist(new_model, calls, monkeypatch, caplog, name):
    """So a resumed run, which captures and checks afresh, equals an unbroken one."""
    model = new_model(name, dropout=0.3)
    calls()
    expected = train(name, model)
    answers = iter([True, True, False, True, True])  # the second update starts afresh
    monkeypatch.setattr(replay.ReplayedCriterion, "serves", lambda *parts: next(answers))
    assert_close(train(name, model), expected, atol=0, rtol=0)
    assert caplog.text.count("replay runs for") == 3


def test_shapes_beyond_the_limit_run_eagerly_with_the_same_result(new_model, calls, monkeypatch, caplog):
    model = new_model("cas", dropout=0.3)
    calls()
    expected = train("cas", model)
    recorder = calls()
    monkeypatch.setattr(replay, "MOST_GRAPHS", 1)
    assert_close(train("cas", model), expected)
    assert (recorder.captures, recorder.replays) == (1, 2 + 4)
    assert caplog.text.count("limit of 1 graphs") == 1


def test_a_failed_range_check_repeats_the_batch_with_the_same_dropout(new_model, calls, monkeypatch):
    name = "sentences-nondeterministic"
    model = new_model(name, dropout=0.3)
    calls()
    expected = train(name, model)

    def spoil(result):
        return result._replace(loss=result.loss * torch.nan) if result.doubtful else result

    def narrow_the_range(index):
        monkeypatch.setattr(guard, "SAFE_GROWTH", -1.0 if index else 580.0)

    guard.counts.clear()
    calls(Faulty(spoil))
    assert_close(train(name, model, before_batch=narrow_the_range), expected)
    assert guard.counts["checked"] > 0


def test_a_graph_whose_range_check_keeps_failing_is_left_alone(new_model, monkeypatch):
    name = "sentences-nondeterministic"
    arch, recorder = MODELS[name][0], CallRecorder()
    batch = replay.Padding(100, filler_rows=True).pad(random_sample(arch, 2, 3, None))
    graph = PassGraphs(new_model(name), criterion_for(arch), recorder).capture(batch)
    monkeypatch.setattr(guard, "SAFE_GROWTH", -1.0)
    assert [graph.checked_replay(batch) for _ in range(12)] == [None] * 12
    assert recorder.replays == 8


class Faulty(CallRecorder):
    """Passes results through `spoil`, and raises `error` after the warm-up of capture number `failing`."""

    def __init__(self, spoil=lambda result: result, error=None, failing=1):
        super().__init__()
        self.spoil, self.error, self.failing = spoil, error, failing

    def capture(self, work):
        replay = super().capture(work)
        if self.error and self.captures == self.failing:
            raise self.error
        return lambda: self.spoil(replay())


def drop_a_gradient(result):
    max(result.gradients, key=torch.norm).zero_()
    return result


@pytest.mark.parametrize(
    ("recorder", "message"),
    [
        (lambda: Faulty(error=RuntimeError("operation not permitted when stream is capturing")), "not permitted"),
        (lambda: Faulty(error=torch.OutOfMemoryError("CUDA out of memory")), "out of memory"),
        (lambda: Faulty(error=MemoryError("too little is left"), failing=2), "too little is left"),
        (lambda: Faulty(spoil=drop_a_gradient), "disagreed"),
        (lambda: Faulty(spoil=lambda result: result._replace(loss=result.loss * torch.nan)), "disagreed"),
    ],
    ids=["capture", "memory", "memory later", "gradient", "nan"],
)
def test_a_failure_warns_once_and_leaves_the_plain_updates(new_model, calls, caplog, recorder, message):
    model = new_model("classifier-max", dropout=0.0 if "left" in message else 0.3)
    expected = train("classifier-max", model)
    recorder = calls(recorder())
    assert_close(train("classifier-max", model), expected)
    [warning] = warnings_in(caplog)
    assert message in warning and "CAS_DISABLE=replay" in warning
    assert recorder.replays <= 3


def test_padding_that_changes_the_result_is_noticed(new_model, calls, caplog, monkeypatch):
    model = new_model("cas")
    expected = train("cas", model)
    calls()
    monkeypatch.setattr(replay, "PAD", 5)
    assert_close(train("cas", model), expected, atol=0, rtol=0)
    assert "disagreed" in warnings_in(caplog)[0]


def test_a_slower_graph_is_not_used(new_model, calls, caplog):
    model = new_model("streams", dropout=0.3)
    expected = train("streams", model)
    recorder = calls(speedup=0.9)
    assert_close(train("streams", model), expected, atol=0, rtol=0)
    assert "replay is no faster" in caplog.text and recorder.replays == 2


@pytest.mark.parametrize("reason", ["CAS_DISABLE", "--report-accuracy", "the criterion Custom", "the model", "hook"])
def test_replay_steps_aside(new_model, calls, caplog, monkeypatch, reason):
    model, criterion, recorder = new_model("cas"), criterion_for("cas_lstm_tiny"), calls()
    if reason == "CAS_DISABLE":
        monkeypatch.setenv("CAS_DISABLE", "replay")
    elif reason == "--report-accuracy":
        criterion.report_accuracy = True
    elif reason == "the model":
        monkeypatch.setattr(type(model), "replayable", False)
    elif reason == "hook":
        model.register_forward_hook(lambda *arguments: logging.getLogger(__name__).info("the hook ran"))
    else:
        criterion.__class__ = type("Custom", (type(criterion),), {})
    train("cas", model, criterion)
    assert recorder.captures == 0 and reason in caplog.text


def test_torchs_data_parallel_wrapper_reduces_replayed_gradients(new_model, calls, monkeypatch):
    """It is fairseq's default on several GPUs. This hook stands for a second rank whose gradients are all zero."""

    def halve(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    def wrap(model):
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        parallel.register_comm_hook(None, halve)
        return ModuleProxyWrapper(parallel)

    model = new_model("cas")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        expected = train("cas", model, wrap=wrap)
        recorder = calls()
        assert_same(train("cas", model, wrap=wrap), expected)
    finally:
        torch.distributed.destroy_process_group()
    assert recorder.replays == 2 + 6


@given(st.integers(1, 5000))
def test_padding_adds_less_than_a_quarter(size):
    rounded = replay.round_up(size)
    assert size <= rounded < 1.25 * size and replay.round_up(rounded) == rounded


def test_padding_keeps_to_the_models_limit_and_spares_a_short_side():
    inputs = {"src_tokens": random_tokens(9, 41), "prev_output_tokens": random_tokens(9, 5)}
    batch = replay.Padding(43, filler_rows=True).pad({"net_input": inputs, "target": random_tokens(9, 5)})
    assert [tuple(tensor.shape) for tensor in batch.values()] == [(10, 43), (10, 8), (10, 8)]


class DeviceOnly(TorchDispatchMode):
    """Refuses what a capture does. The meta device stands in for the GPU: reading from it fails by itself."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        outputs = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        is_copy = operation in (aten.copy_.default, aten._to_copy.default)
        from_host = any(tensor.is_cpu and (tensor.dim() or is_copy) for tensor in inputs)
        assert not (from_host and any(tensor.is_meta for tensor in outputs)), f"{operation} copies from the host"
        return result


@pytest.fixture
def device_only(monkeypatch):
    """`torch.tensor(numbers, device=...)` copies too, out of a dispatch mode's sight."""

    def on_the_host_only(make):
        def checked(data, *args, **kwargs):
            tensor = make(data, *args, **kwargs)
            assert torch.is_tensor(data) or not tensor.is_meta, f"{make.__name__} copies from the host"
            return tensor

        return checked

    monkeypatch.delenv("CAS_BACKEND", raising=False)
    for owner, name in ((torch, "tensor"), (torch, "as_tensor")):
        monkeypatch.setattr(owner, name, on_the_host_only(getattr(owner, name)))
    return DeviceOnly()


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: torch.arange(3).to(x),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: torch.tensor([1, 2], device=x.device),
    ],
)
def test_the_stand_in_for_a_capture_notices_faults(device_only, fault):
    x = torch.empty(3, device="meta")
    with device_only, pytest.raises((AssertionError, RuntimeError, NotImplementedError)):
        fault(x)


@pytest.mark.parametrize("name", MODELS)
def test_a_replayed_pass_neither_reads_from_the_device_nor_copies_to_it(new_model, device_only, name):
    arch, model = MODELS[name][0], new_model(name, dropout=0.3).float()
    states = model.decoder.zero_states(9) if "streams" in name else None
    model.to("meta")
    sample = random_sample(arch, 2, 3, Memory(states), window=2)
    batch = {key: tensor.to("meta") for key, tensor in replay.Padding(3, filler_rows=True).pad(sample).items()}
    passes = PassGraphs(model, criterion_for(arch), recorder=Namespace(capture=lambda work: work))
    graph = passes.capture(batch)
    with device_only:
        result = graph.replay(batch)
    assert all(gradient.is_meta for gradient in result.gradients)
    assert (result.doubtful is not None) == name.endswith((*KINDS, "window"))
