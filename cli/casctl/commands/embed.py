"""casctl embed"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from cas_lstm_plugins.analysis.embedding import BY_WORD, POOLS, WORD_POOLS, Embedding
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families import FAMILIES, LANGUAGE_MODELLING, TRANSLATION, Runtime, family_of
from cas_lstm_plugins.families.loading import open_ensemble
from cas_lstm_plugins.text.files.reading import STDIN, name_of
from cas_lstm_plugins.text.files.segments import TextLayout
from cas_lstm_plugins.text.vocabularies.subwords import split_words
from cas_lstm_plugins.text.vocabularies.units import WordForm, read_lm_blocks
from casctl.commands import options, probing
from casctl.display import terminal

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

_LONGEST_WORD = 256  # characters; NumPy gives every entry of `word` the room of the longest


def _check_words(texts: Sequence[str], source: Path) -> None:
    for number, text in enumerate(texts, 1):
        longest = max(map(len, split_words(text)), default=0)
        if longest > _LONGEST_WORD:
            raise UserError(
                f"{name_of(source)}, line {number}: has a word of {longest:,} characters, and the limit for "
                f"--pool word is {_LONGEST_WORD}. Remove it or put spaces in it, or use --pool mean."
            )


def _arrays(texts: Sequence[str], vectors: "Tensor | list[Tensor]") -> dict[str, "np.ndarray"]:
    """What the file holds. No array has Python objects, so reading it needs no pickle."""
    import numpy as np

    if not isinstance(vectors, list):
        return {"vectors": vectors.numpy(), "line": np.arange(1, len(texts) + 1)}
    words = [split_words(terminal.as_text(text)) for text in texts]
    return {
        "vectors": np.concatenate([rows.numpy() for rows in vectors]),
        "line": np.repeat(np.arange(1, len(texts) + 1), [len(line) for line in words]),
        "position": np.concatenate([np.arange(1, len(line) + 1) for line in words]),
        "word": np.array(list(itertools.chain.from_iterable(words)), dtype=str),
    }


def embed(
    context: Context,
    models: options.Models,
    output: Annotated[Path, Option("--output", "-o", help="The NumPy file to write, ending in .npz.")],
    source: Annotated[
        Path, Option("--input", "-i", help="Sentences, one a line.", show_default="standard input")
    ] = STDIN,
    layer: Annotated[
        int | None,
        Option(
            help="0 is the embeddings, 1 the first layer and -1 the last.",
            show_default="the last; with --readings, the first with a stack",
        ),
    ] = None,
    pool: Annotated[
        str | None,
        Option(
            metavar="|".join(POOLS),
            help="How a line's tokens make one vector. 'word' gives one for each word instead.",
            show_default="mean; a classifier's own",
        ),
    ] = None,
    word_pool: Annotated[
        str, Option(metavar="|".join(WORD_POOLS), help="Which of a word's tokens stand for it.")
    ] = Embedding.word_pool,
    readings: Annotated[bool, Option("--readings", help="Give what the stack reads, not the hidden states.")] = False,
    tag: options.Tag = None,
    lowercase: probing.Lowercase = False,
    split_punctuation: probing.SplitPunctuation = False,
    ptb_form: probing.PTBForm = False,
    batch_size: options.BatchSize = Embedding.batch_size,
    length_limit: options.LengthLimit = None,
    checkpoint: options.Checkpoint = "best",
    device: options.Device = "auto",
    precision: options.ModelPrecision = "fp32",
    text_column: options.TextColumn = None,
    lines: options.Lines = False,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Write the hidden states of a language model, a translator's encoder or a classifier, by line or by word."""
    import numpy as np

    embedding = Embedding(layer=layer, pool=pool, word_pool=word_pool, readings=readings, batch_size=batch_size)
    if output.suffix != ".npz":
        raise UserError(f"{output} names no file of NumPy arrays. End it in .npz.")
    with terminal.results(output, source) as file:
        folders = open_ensemble(models, checkpoint, *(family for family in FAMILIES.values() if family.has_python_api))
        family = family_of(folders[0].manifest)
        is_language_model = family is LANGUAGE_MODELLING
        if not is_language_model:
            options.refuse_unused(context, probing.FORM_OPTIONS, family.models_title)
        if family is not TRANSLATION:
            options.refuse_unused(context, {"tag"}, family.models_title)
        layout = TextLayout(text_column, lines)
        blocks = read_lm_blocks(source, folders[0].manifest.unit, encoding, layout=layout, compose=False)
        texts = list(itertools.chain.from_iterable(blocks))
        if not any(map(str.strip, texts)):
            raise UserError(f"{name_of(source)} is empty. Give one sentence on each line.")
        if pool == BY_WORD:
            _check_words(texts, source)
        with terminal.status("Embedding"):
            runtime = Runtime(device, length_limit, precision)
            form = WordForm(lowercase=lowercase, split_punctuation=split_punctuation, ptb=ptb_form)
            embed_texts: Callable[..., Tensor | list[Tensor]]
            if is_language_model:
                embed_texts = probing.load(folders, runtime, form).embed
            elif family is TRANSLATION:
                embed_texts = TRANSLATION.load(folders, runtime).tagged(tag).embed
            else:
                embed_texts = family.load(folders, runtime).embed
            arrays = _arrays(texts, embed_texts(texts, **dataclasses.asdict(embedding)))
        np.savez(file.buffer, **arrays)  # type: ignore[arg-type]  # a key might be allow_pickle
    rows, width = arrays["vectors"].shape
    terminal.note(f"Wrote {output}: {rows:,} vectors of {width}, one for each {'word' if pool == BY_WORD else 'line'}.")
