"""Makes stored/state-dicts-RELEASE.pt: each public module's arguments and state dict, with an input and its result.

Run `python -m tools.make_state_dicts RELEASE` once for a release, with that release's code on the path.
"""

import sys
from pathlib import Path

import torch

from cas_lstm_plugins import nn

SIZES = {"input_size": 4, "hidden_size": 3, "num_layers": 2}
CASES = {
    "cas": ("CASLSTM", SIZES | {"bidirectional": True}),
    "cas-constant": ("CASLSTM", SIZES | {"lam": 0.25, "num_layers": 3}),
    "cas-trainable": ("CASLSTM", SIZES | {"batch_first": True, "lam": "trainable", "residual": True}),
    "cas-none": ("CASLSTM", SIZES | {"lam": "none"}),
    "cas-peephole": ("CASLSTM", SIZES | {"bias": False, "lam": "peephole"}),
    "cas-scaled": ("CASLSTM", SIZES | {"lam": "scaled"}),
    "lstm": ("CASLSTM", SIZES | {"cell": "lstm"}),
    "mogrifier": ("MogrifierLSTM", SIZES | {"rounds": 3, "rank": 2, "cap_input_gate": True}),
    "no-zigzag": ("MogrifierLSTM", SIZES | {"rounds": 4, "variant": "no-zigzag"}),
    "mlstm": ("MogrifierLSTM", SIZES | {"variant": "mlstm", "cell": "cas"}),
    "nondeterministic": ("StackAttention", {"embed_dim": 4, "states": 2, "symbols": 2, "heads": 2}),
    "windowed": ("StackAttention", {"embed_dim": 4, "states": 2, "value_dim": 3, "window": 3}),
    "superposition": ("StackAttention", {"embed_dim": 4, "stack": "superposition"}),
    "bounded-depth": ("StackAttention", {"embed_dim": 4, "stack": "superposition", "depth": 2, "activation": "tanh"}),
}


@torch.no_grad()
def record(class_name, arguments):
    module = getattr(nn, class_name)(**arguments, backend="reference")
    for parameter in module.parameters():  # some start at zero, where they would not show in the result
        parameter.normal_(std=0.5)
    x = torch.randn(2, 5, 4)
    state_dict = dict(module.state_dict())
    return {"class": class_name, "arguments": arguments, "state_dict": state_dict, "input": x, "result": module(x)}


if __name__ == "__main__":
    torch.manual_seed(0)
    with (Path(__file__).parents[1] / "tests/stored" / f"state-dicts-{sys.argv[1]}.pt").open("xb") as file:
        torch.save({name: record(*case) for name, case in CASES.items()}, file)
