from argparse import Namespace

import torch
from fairseq.optim.sgd import SGD
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins.plugin.optim.plateau import PlateauConfig, PlateauSchedule


def schedule(**options):
    optimizer = SGD(Namespace(lr=[1.0], momentum=0, weight_decay=0), [torch.zeros(1, requires_grad=True)])
    return PlateauSchedule(
        PlateauConfig(**{"lr": [1.0], "maximize_best_checkpoint_metric": False} | options), optimizer
    )


@given(st.lists(st.sampled_from([1.0, 1.00005, 1.0003, 2.0, 3.0]), max_size=20), st.integers(0, 3), st.booleans())
def test_it_follows_torchs_schedule_across_resumes(scores, patience, maximize):
    options = {"lr_patience": patience, "maximize_best_checkpoint_metric": maximize}
    ours, optimizer = schedule(**options), torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max" if maximize else "min", 0.5, patience)
    for score in scores:
        ours.step(1, score)
        theirs.step(score)
        state, ours = ours.state_dict(), schedule(**options)
        ours.load_state_dict(state)
        assert ours.step_update(9) == ours.optimizer.get_lr() == optimizer.param_groups[0]["lr"]


def test_gains_after_an_infinite_first_score_keep_the_rate():
    ours = schedule(lr_patience=0)
    for score in (float("inf"), 100, 50):
        ours.step(1, score)
    assert ours.step_update(9) == 1


def test_warm_up():
    assert [schedule(warmup_updates=3).step_update(n) for n in range(5)] == [0.25, 0.5, 0.75, 1, 1]
