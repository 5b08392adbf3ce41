import numpy as np
import pytest
import torch
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks import setup_task
from fairseq.trainer import Trainer
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cas_lstm_plugins.corpora.streams import Streams
from cas_lstm_plugins.models.streaming import Memory
from cas_lstm_plugins.plugin.tasks.averaging import WeightAverage
from cas_lstm_plugins.plugin.tasks.stream_lm import Corpus, Windows
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.plan import plan_training

pytestmark = pytest.mark.filterwarnings("ignore")  # hydra's and torch's, from fairseq's trainer
NO_DROPOUT = [word for kind in ("input", "inter-layer", "state", "output") for word in (f"--{kind}-dropout", "0")]
SHAPES = {"total": st.integers(1, 90), "count": st.integers(1, 12), "window": st.integers(1, 12)}


@given(**SHAPES, groups=st.integers(1, 4))
def test_evaluation_has_every_token_once_after_the_one_before(total, count, window, groups):
    batches = Windows(Streams(np.arange(4, 4 + total), count, window), groups)
    samples = [sample for sample in map(batches.__getitem__, range(len(batches))) if sample]
    pairs = torch.cat([torch.stack([s["net_input"]["src_tokens"], s["target"]], 2).flatten(0, 1) for s in samples])
    assert sorted(pairs[pairs[:, 1] != 1].tolist()) == [[2, 4], *([n, n + 1] for n in range(4, 3 + total))]
    assert sum(sample["ntokens"] for sample in samples) == total


@given(**SHAPES, shift=st.integers(-90, 90))
def test_training_streams_run_on_and_wrap_round(total, count, window, shift):
    streams = Streams(np.arange(total), count, window, wrap=True, shift=shift)
    targets = torch.cat([targets for _, targets in streams], dim=1)
    assert targets.shape == (count, len(streams) * window) and len(targets.unique()) == total
    assert ((targets.diff() - 1) % total == 0).all() and targets[0, 0] == shift % total


def test_resets_are_as_likely_as_asked_whatever_the_grouping():
    def fresh(groups):
        batches = Windows(Streams(np.arange(60_000), 12, 5, wrap=True), groups, 0.05, (1, 1))
        return torch.cat([batches[index]["fresh"] for index in range(len(batches))])

    assert torch.equal(fresh(1), fresh(3)) and fresh(1)[:12].all()
    assert fresh(1)[12:].float().mean().item() == pytest.approx(0.05, abs=0.007)


def test_each_epoch_starts_at_another_line(lm_data):
    corpus = Corpus(lm_data / "train")
    shifts = [corpus.random_shift(1, epoch) for epoch in range(1, 30)]
    assert all(corpus.tokens[shift - 1] == 2 for shift in shifts) and min(shifts) < 0 < max(shifts)


def trainer_for(data, tmp_path, *flags):
    plan = plan_training(
        TrainConfig(data=data, arch="mogrifier_lm_tiny", out=tmp_path, fairseq_flags=[*NO_DROPOUT, *flags])
    )
    cfg = convert_namespace_to_omegaconf(plan.args)
    task = setup_task(cfg.task)
    trainer = Trainer(cfg, task, task.build_model(cfg.model), task.build_criterion(cfg.criterion))
    task.load_dataset("valid")
    return trainer, trainer.get_train_iterator(1).next_epoch_itr()


def test_updates_are_the_papers(lm_data, tmp_path):
    """Against the paper's loss, clipping and Adam written out, with accumulation on and validation in between."""
    flags = ["--batch-size", "2", "--update-freq", "2", "--l2-penalty", "0.3", "--clip-norm", "4", "--adam-eps", "0.01"]
    trainer, batches = trainer_for(lm_data, tmp_path, *flags, "--state-reset", "0.3")
    model, memory = trainer.task.build_model(trainer.cfg.model), Memory()
    model.load_state_dict(trainer.model.state_dict())
    weights = list(model.parameters())
    squares, resets = [torch.zeros_like(weight) for weight in weights], 0
    for step in range(1, 5):
        samples = [next(batches), next(batches)]
        trainer.train_step(samples)
        trainer.valid_step(trainer.get_valid_iterator("valid").first_batch)
        inputs = torch.cat([sample["net_input"]["src_tokens"] for sample in samples])
        targets, fresh = (torch.cat([sample[key] for sample in samples]) for key in ("target", "fresh"))
        if step > 1:
            memory.states[fresh], resets = 0, resets + fresh.sum()
        loss = -model(inputs, memory=memory)[0].log_softmax(2).gather(2, targets[..., None]).sum() / 4
        gradients = torch.autograd.grad(loss + 0.3 / 2 * sum(weight.square().sum() for weight in weights), weights)
        norm = torch.cat([g.flatten() for g in gradients]).norm()
        assert norm > 4
        for weight, square, g in zip(weights, squares, gradients, strict=True):
            square.lerp_((g * 4 / norm) ** 2, 0.001)
            weight.data -= 0.01 * (1 - 0.999**step) ** 0.5 * (g * 4 / norm) / (square.sqrt() + 0.01)
    assert 0 < resets < 12
    assert_close(trainer.model.state_dict(), model.state_dict(), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("by_patience", [False, True])
def test_validation_gets_the_mean_of_all_updates_after_the_trigger(lm_data, tmp_path, by_patience):
    flags = ["--average-patience", "2", "--temperature-tokens", "0", "--average-after", "0" if by_patience else "2"]
    trainer, batches = trainer_for(lm_data, tmp_path, *flags)
    history = []
    for step in range(5):
        trainer.task.stop_rule.validations_since_best = step if by_patience and step < 3 else 0
        trainer.train_step([next(batches)])
        history.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().clone())
        trainer.begin_valid_epoch(1)
        expected = torch.stack(history[min(step, 2) :]).mean(0)
        assert_close(torch.nn.utils.parameters_to_vector(trainer.model.parameters()), expected)
    assert_close(
        torch.cat([weight.flatten() for weight in trainer.task.checkpoint_state()["average"]["set_aside"]]), history[-1]
    )


def test_the_mean_of_half_precision_weights_keeps_moving():
    average, weights = WeightAverage(), [torch.zeros(1, dtype=torch.bfloat16)]
    for step in range(2000):
        average.add([weights[0].fill_(1 if step < 1000 else 2)])
    average.swap_in(weights)
    assert weights[0].item() == 1.5
    average.swap_out(weights)
    assert weights[0].item() == 2
