"""fairseq's beam search, with a length limit for each sentence in place of one for the batch."""

from collections.abc import Sequence
from typing import Any

import torch
from fairseq.search import BeamSearch
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor


class _LimitedSearch(BeamSearch):
    def __init__(self, dictionary: Any, limits: Tensor) -> None:
        super().__init__(dictionary)
        self._limits, self._not_text = limits, [dictionary.bos(), dictionary.unk()]

    def step(self, step: int, lprobs: Tensor, scores: Tensor, tokens: Tensor, sentences: Tensor) -> Any:
        lprobs[:, :, self._not_text] = -torch.inf
        must_end = self._limits[sentences] <= step
        if must_end.any():
            lprobs[must_end, :, : self.eos] = -torch.inf
            lprobs[must_end, :, self.eos + 1 :] = -torch.inf
        return super().step(step, lprobs, scores, tokens, sentences)


def beam_search(
    models: Sequence[Any], dictionary: Any, source: Tensor, limits: Sequence[int], beam: int
) -> list[list[tuple[list[int], float]]]:
    """Padded source [B, S] -> each sentence's finished hypotheses as (tokens, log-probability).

    The tokens leave out the end-of-sentence, and number at most the sentence's entry in `limits`.
    """
    search = _LimitedSearch(dictionary, torch.tensor(limits, device=source.device))
    generator = SequenceGenerator(
        models, dictionary, beam, max_len_b=max(limits), normalize_scores=False, search_strategy=search
    )
    sample = {"net_input": {"src_tokens": source, "src_lengths": source.ne(dictionary.pad()).sum(1)}}
    return [
        [(hypothesis["tokens"][:-1].tolist(), hypothesis["score"].item()) for hypothesis in hypotheses]
        for hypotheses in generator.generate(models, sample)
    ]
