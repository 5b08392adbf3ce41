"""Graphs replaced by calls, so that everything else about replay runs on a CPU."""

import torch
from torch.utils._pytree import tree_leaves

from cas_lstm_plugins.ops import graphs


class CallRecorder:
    """Like `GraphRecorder`, down to the warm-up and to results that last only until the next replay."""

    def __init__(self):
        self.captures = 0
        self.replays = 0
        self._last_results = []

    def capture(self, work):
        with graphs.preserved_random_state(torch.device("cpu")):
            work()
        self.captures += 1

        def replay():
            self.replays += 1
            for tensor in self._last_results:
                tensor.data.fill_(torch.nan)
            result = work()
            self._last_results = [leaf for leaf in tree_leaves(result) if _is_float_tensor(leaf)]
            return result

        return replay


def _is_float_tensor(value):
    return torch.is_tensor(value) and value.is_floating_point()


def use_calls(patch, recorder, speedup=2.0):
    """Make `recorder` serve every device, and every graph seem `speedup` times as fast. `patch` is like `setattr`."""

    def made_up_speedup(eager, replayed, device):
        eager()
        replayed()
        return speedup

    patch(graphs, "new_recorder", lambda device, spare_bytes=0: recorder)
    patch(graphs, "speedup", made_up_speedup)
    return recorder


def use_calls_for_good():
    """For a trainer's own process."""
    use_calls(setattr, CallRecorder())
