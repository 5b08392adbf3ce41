"""Dynamic evaluation from a graph, which is replaced by a call; and how many Monte Carlo passes share a batch."""

import logging
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from cas_lstm_plugins.corpora.streams import Streams
from cas_lstm_plugins.models import dynamic, streaming
from tests.helpers.called_graphs import CallRecorder, use_calls

TOKENS = np.random.default_rng(0).integers(4, 20, 23)
SETTINGS = dynamic.Adaptation(lr=0.01, decay=0.1, epsilon=0.01, window=5)


@pytest.fixture
def adapt(build):
    """Two passes with dropout, one after the other."""
    decoder = build("mogrifier_lm_tiny", hidden_size=6).decoder.eval()
    rms = dynamic.gradient_rms(decoder, Streams(TOKENS, count=2, window=5, wrap=True), batches=2, temperature=1.0)
    noisy = streaming.with_dropout(decoder, 2.0)

    def adapt():
        torch.manual_seed(1)
        return [dynamic.adapting_log_probs(noisy, TOKENS, 0.9, rms, SETTINGS) for _ in range(2)]

    dynamic.REPLAY.reset()
    yield adapt
    dynamic.REPLAY.reset()


def test_replayed_passes_equal_eager_ones(adapt, monkeypatch):
    expected = adapt()
    recorder = use_calls(monkeypatch.setattr, CallRecorder())
    assert_close(adapt(), expected, atol=0, rtol=0)
    assert not torch.equal(*expected)
    assert recorder.replays == 4 + 2 * 4  # the check's, and each pass's whole windows


class Stuck(CallRecorder):
    def capture(self, work):
        with torch.random.fork_rng([]):
            scores = work()
        return lambda: scores


class FailingSecondTime(CallRecorder):
    def capture(self, work):
        replay = super().capture(work)
        if self.captures == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return replay


@pytest.mark.parametrize(("recorder", "message"), [(Stuck, "disagreed"), (FailingSecondTime, "out of memory")])
def test_a_faulty_graph_is_not_used(adapt, monkeypatch, caplog, recorder, message):
    expected = adapt()
    use_calls(monkeypatch.setattr, recorder())
    assert_close(adapt(), expected, atol=0, rtol=0)
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert message in warning.getMessage()


@pytest.mark.parametrize(("gigabytes", "fewest", "most"), [(80, 200, 2000), (8, 17, 199), (0.01, 1, 1)])
def test_a_gpu_takes_as_many_passes_at_once_as_it_has_room_for(monkeypatch, gigabytes, fewest, most):
    decoder = Namespace(  # the sizes of the paper's model for the Penn Treebank
        temperature=Namespace(device=torch.device("cuda")),
        values_per_token=lambda: 10_000 + 2 * 10 * 900,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Namespace(total_memory=gigabytes * 2**30))
    assert fewest <= streaming.rows_at_once(decoder, window=70, on_cpu=16) <= most
