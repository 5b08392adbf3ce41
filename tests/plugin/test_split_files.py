"""The binary files of a split, against those that fairseq's own builder writes."""

import random

import pytest
import torch
from fairseq.data.indexed_dataset import make_builder

from cas_lstm_plugins.storage.data_writing import SplitFile
from cas_lstm_plugins.text.vocabularies.subwords import EOS


@pytest.mark.parametrize("symbols", [10, 65_499, 65_500, 70_000])
@pytest.mark.parametrize("tag", [(), (5,), (6, 4)])
def test_the_files_are_fairseqs_to_the_byte(symbols, tag, tmp_path):
    generator = random.Random(0)
    sentences = [generator.choices([3, 4, symbols - 1], k=length) for length in (0, 3, 0, 0, 7, 1, *[2, 0] * 30)]
    ours = SplitFile(tmp_path / "ours.de-en.de", symbols)
    counts = ours.add(sentences[:3], tag) + ours.add(sentences[3:4], tag) + ours.add(sentences[4:], tag)
    ours.write_index()

    theirs = make_builder(str(tmp_path / "theirs.bin"), "mmap", symbols)
    for sentence in sentences:
        theirs.add_item(torch.tensor([*tag, *sentence, EOS]))
    theirs.finalize(str(tmp_path / "theirs.idx"))
    for ending in ("bin", "idx"):
        assert (tmp_path / f"ours.de-en.de.{ending}").read_bytes() == (tmp_path / f"theirs.{ending}").read_bytes()
    assert counts[-1] == sum(sentence.count(symbols - 1) for sentence in sentences)
    assert counts.sum() == sum(map(len, sentences))
