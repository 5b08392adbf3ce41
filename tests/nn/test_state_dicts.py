"""State dicts that earlier releases saved. See tools/make_state_dicts.py."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from cas_lstm_plugins import nn

RECORDS = {
    f"{path.stem}-{name}": record
    for path in sorted((Path(__file__).parents[1] / "stored").glob("state-dicts-*.pt"))
    for name, record in torch.load(path, weights_only=True).items()
}


def test_every_public_module_is_recorded():
    assert {record["class"] for record in RECORDS.values()} == set(nn.__all__)


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_a_state_dict_loads_and_gives_the_recorded_result(record):
    module = getattr(nn, record["class"])(**record["arguments"])
    module.load_state_dict(record["state_dict"])
    assert_close(module(record["input"]), record["result"])
