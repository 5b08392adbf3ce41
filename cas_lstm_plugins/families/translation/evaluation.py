"""A translator's BLEU and chrF on pairs of sentences."""

import dataclasses
from collections.abc import Sequence

from cas_lstm_plugins.families.base import Runtime
from cas_lstm_plugins.families.translation.bleu import Scorer, tokenized_bleu, tokenizer_for
from cas_lstm_plugins.families.translation.info import TranslationInfo, text_form_of
from cas_lstm_plugins.families.translation.loading import load_translator
from cas_lstm_plugins.families.translation.metrics import TranslationMetrics
from cas_lstm_plugins.families.translation.references import References
from cas_lstm_plugins.inference.evaluation import EvalConfig, Evaluation
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.slips import warn_of_slips
from cas_lstm_plugins.text.vocabularies.subwords import Subwords
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_of_unwritable


def evaluate_translator(
    folders: Sequence[ModelFolder],
    sources: Sequence[str],
    references: References,
    split: str | None,
    config: EvalConfig,
) -> Evaluation:
    """Translate the sources and score them. `split` is None for the user's own files."""
    manifest = folders[0].manifest
    form = text_form_of(manifest)
    tokenizer = config.tokenize or tokenizer_for(manifest.info(TranslationInfo).bleu_tokenizer, references[0])
    scorer = Scorer(tokenizer, config.lowercase or form.tokenised)
    prepared = [[form.prepare(line, side=1) for line in lines] for lines in references]
    subwords = folders[0].vocabulary
    assert isinstance(subwords, Subwords)
    warn_of_unwritable(subwords, "the references", prepared[0])
    for number, lines in enumerate(references, 1):
        warn_of_slips(sources, lines, f"the '{split}' split" if split else f"the input and reference {number}")

    translator = load_translator(folders, Runtime(config.device, config.length_limit))
    blocks = translator.translate_blocks([sources], n=1, decoding=dataclasses.replace(config.decoding, shape="lines"))
    best = [translations[0] for block in blocks for translations in block]
    texts = [translation.scored.text for translation in best]

    metrics = TranslationMetrics(
        **scorer(texts, references),
        tokenized_bleu=tokenized_bleu([found.as_written for found in best], prepared) if form.tokenised else None,
        split=split,
        beam=config.decoding.beam_for(1),
        length_penalty=config.decoding.length_penalty,
        by_sentence=not manifest.text_form,
    )
    return Evaluation(metrics=metrics, outputs=texts, references=list(references[0]))
