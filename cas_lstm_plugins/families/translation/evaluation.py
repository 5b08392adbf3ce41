"""Evaluating a translator: its options, the sources with their references, and BLEU and chrF."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import cast

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.translation.info import (
    TranslationInfo,
    choose_tag,
    stored_pairs,
    stored_tags,
    text_form_of,
)
from cas_lstm_plugins.inference.decoding import DEFAULT_BEAM, Decoding
from cas_lstm_plugins.inference.evaluation import (
    NOT_IN_KEY,
    OWN_TEXT,
    EvalOptions,
    Evaluation,
    Names,
    listed,
    results_file,
)
from cas_lstm_plugins.inference.metrics import Metrics, PairedTest, Summary
from cas_lstm_plugins.records import as_path, optional
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.storage.splits import StoredSplit
from cas_lstm_plugins.text.files.in_memory import PathLike, Text, is_sequence, text_file
from cas_lstm_plugins.text.files.reading import name_of
from cas_lstm_plugins.text.files.segments import TextLayout, read_columns, read_pairs, read_segments
from cas_lstm_plugins.text.slips import warn_of_slips
from cas_lstm_plugins.text.vocabularies.subwords import Subwords
from cas_lstm_plugins.text.vocabularies.unknown_text import warn_of_unwritable

logger = logging.getLogger(__name__)

References = Sequence[Sequence[str]]  # a line for each source, from each translator


@dataclass(frozen=True, eq=False)
class TranslationEvalOptions(EvalOptions):
    """How to evaluate a translator."""

    reference: Text | None = field(default=None, metadata=OWN_TEXT)  # a path or lines, or a list of those
    _: KW_ONLY
    reference_column: Names | None = field(default=None, metadata=OWN_TEXT)  # of `reference`, or else of `input`
    output: PathLike | None = field(default=None, metadata=NOT_IN_KEY)  # a file to keep the translations in
    tag: str | None = None  # to translate with; by default a stored split's own
    beam: int = DEFAULT_BEAM
    length_penalty: float = Decoding.length_penalty
    max_length: int | None = None  # subwords above which a sentence is cut; by default from the training data
    tokenize: str | None = None  # sacreBLEU's tokeniser; by default the model's
    lowercase: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.decoding().beam_for(1)
        if self.input is not None and self.reference is None and self.reference_column is None:
            raise UserError(
                "BLEU needs a reference translation. Name it with --reference, or with --reference-column. "
                "In Python, write evaluate(sources, references)."
            )

    def check(self, folders: Sequence[ModelFolder], precision: str) -> None:
        if self.tag is not None or self.input is not None:
            choose_tag(folders[0].manifest.info(TranslationInfo).tags, self.tag)

    def decoding(self) -> Decoding:
        return Decoding(
            beam=self.beam,
            length_penalty=self.length_penalty,
            batch_size=self.batch_size,
            max_length=self.max_length,
            shape="lines",
        )


@dataclass(frozen=True, kw_only=True)
class TranslationMetrics(Metrics):
    """The result of evaluating a translator."""

    bleu: float
    chrf: float
    signature: str  # sacreBLEU's, of BLEU
    chrf_signature: str
    length_ratio: float
    sentences: int
    beam: int
    length_penalty: float
    tokenized_bleu: float | None = optional()  # for a protocol that tokenises
    by_sentence: bool | None = optional()  # whether lines were split into sentences; version 0.1.0 split few

    def summary(self, source: str) -> Summary:
        return [
            f"{self.split or source}: {self.sentences:,} sentences, beam {self.beam}",
            f"BLEU {self.bleu:.2f}  {self.signature}",
            f"chrF {self.chrf:.2f}  {self.chrf_signature}",
        ]

    def reported(self) -> list[str]:
        return ["bleu"] if self.tokenized_bleu is None else ["bleu", "tokenized_bleu"]

    def basis(self) -> dict[str, object]:
        return {"signature": self.signature}

    def signature_of(self, metric: str) -> str | None:
        return f"beam:{self.beam}|{self.signature}" if metric == "bleu" else None

    def of_outputs(self, outputs: Sequence[str], references: Sequence[str]) -> "TranslationMetrics":
        from cas_lstm_plugins.families.translation.bleu import Scorer

        scores = Scorer.from_signature(self.signature)(outputs, [references])
        return dataclasses.replace(self, **scores, tokenized_bleu=None)

    def paired_test(
        self, metric: str, ours: Sequence[str], theirs: Sequence[str], references: Sequence[str]
    ) -> PairedTest | None:
        from cas_lstm_plugins.families.translation.bleu import paired_bootstrap

        return paired_bootstrap(ours, theirs, references, self.signature) if metric == "bleu" else None


def _is_path(given: object) -> bool:
    return isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.isfile(given))  # noqa: PTH113 (any text)


def _reference_sets(given: Text, sources: object) -> list[Text]:
    """What each translator wrote, from one text, from a list of texts, or from a list of references for each source."""
    is_table = isinstance(given, Mapping) or hasattr(given, "columns") or hasattr(given, "column_names")
    if is_table or not is_sequence(given):
        return [given]
    items = list(cast(Iterable[Text], given))
    if items and all(map(_is_path, items)):
        return items
    if not any(map(is_sequence, items)):
        return [items]
    lists = [list(cast(Iterable[Text], item)) if is_sequence(item) else [item] for item in items]
    is_column = not isinstance(given, list | tuple)
    count = len(sources) if is_sequence(sources) and isinstance(sources, Sized) else None
    if not (is_column or (len(lists) == count and any(len(own) != count for own in lists))):
        return [item if _is_path(item) else own for item, own in zip(items, lists, strict=True)]
    return [[own[n] if n < len(own) else None for own in lists] for n in range(max(map(len, lists)))]


def _read_test_set(
    source: Path, files: Sequence[Path], options: TranslationEvalOptions
) -> tuple[Sequence[str], References]:
    """One file of references goes with every column, and one column with every file."""
    columns: list[str | None] = [*listed(options.reference_column)] or [None]
    if len(files) != len(columns) and min(len(files), len(columns)) > 1:
        raise UserError(f"There are {len(files)} references but {len(columns)} columns. Give one column, or one each.")
    count = max(len(files), len(columns))
    wanted = zip(([*files] * count)[:count], (columns * count)[:count], strict=True)
    layouts = [(path, dataclasses.replace(options.text_layout(), reference_column=column)) for path, column in wanted]
    if count == 1:
        [(path, layout)] = layouts
        sides = list(zip(*read_pairs(source, path, options.encoding, layout=layout, compose=False), strict=True))
    else:
        for_references = [(path, layout.for_references()) for path, layout in layouts]
        sides = _read_sides([(source, options.text_layout()), *for_references], options.encoding)
    sources, *references = sides
    return sources, references


def _read_sides(wanted: Sequence[tuple[Path, TextLayout]], encoding: str) -> list[tuple[str, ...]]:
    """Each file is read once, since it may be a pipe, and since all its wanted columns together show its header."""
    found: dict[tuple[Path, TextLayout], Sequence[str]] = {}
    for path in dict(wanted):
        layouts = [layout for own, layout in wanted if own == path]
        if all(layout.column for layout in layouts):
            rows = list(read_columns(path, layouts, encoding))
        else:
            rows = [[line] * len(layouts) for line in read_segments(path, encoding, layout=layouts[0], compose=False)]
        found |= {(path, layout): [row[n] for row in rows] for n, layout in enumerate(layouts)}
    count = len(found[wanted[0]])
    for (path, _), lines in found.items():
        if not count or len(lines) < count or any(map(str.strip, lines[count:])):
            raise UserError(
                f"{name_of(wanted[0][0])} has {count} lines and {name_of(path)} has {len(lines)}. "
                "Give each reference a line for every source."
            )
    return [tuple(found[key][:count]) for key in wanted]


def _without_missing(sources: Sequence[str], references: References) -> tuple[Sequence[str], References]:
    """In a table an empty cell is no translation. Another of the row's stands in for it, which changes no score."""
    rows = []
    for source, *targets in zip(sources, *references, strict=True):
        present = next(filter(str.strip, targets), "")
        if present or not source.strip():
            rows.append([source, *(target if target.strip() else present for target in targets)])
    if not rows:
        raise UserError("No row has a reference translation. Check --reference-column.")
    if len(rows) < len(sources):
        logger.warning("%d of the %d rows have no reference, and are left out.", len(sources) - len(rows), len(sources))
    kept_sources, *kept_references = zip(*rows, strict=True)
    return kept_sources, kept_references


@dataclass(frozen=True, kw_only=True)
class TestSet:
    sources: Sequence[str]
    references: References
    split: StoredSplit | None = None  # None for the caller's own text
    files: Sequence[Path] = ()  # the caller's

    def tags(self, chosen: str | None) -> list[str | None]:
        """Of each source. Those of a stored split hold unless one is chosen."""
        if chosen is None and self.split:
            return stored_tags(self.split.folder, self.split.name, len(self.sources))
        return [chosen] * len(self.sources)


def stored_test_set(split: StoredSplit) -> TestSet:
    sources, targets = zip(*stored_pairs(split.folder, split.name, split.endings), strict=True)
    return TestSet(sources=sources, references=[targets], split=split)


def own_test_set(source: Path, options: TranslationEvalOptions) -> TestSet:
    sets = [source] if options.reference is None else _reference_sets(options.reference, options.input)
    names = ["reference"] if len(sets) == 1 else [f"reference {number}" for number in range(1, len(sets) + 1)]
    files = list(map(text_file, sets, names))
    sources, references = _read_test_set(source, files, options)
    has_gaps = any(not isinstance(cell, str) for lines in sets if isinstance(lines, list) for cell in lines)
    if has_gaps or options.reference_column is not None:
        sources, references = _without_missing(sources, references)
    return TestSet(sources=sources, references=references, files=[source, *files])


def evaluate_translator(
    folder: ModelFolder,
    test_set: TestSet,
    options: TranslationEvalOptions,
    translate: Callable[[], list[tuple[str, str]]],
) -> Evaluation:
    """BLEU and chrF. `translate` gives each source's translation, and the same in the model's text form."""
    from cas_lstm_plugins.families.translation.bleu import Scorer, tokenized_bleu, tokenizer_for

    sources = test_set.sources
    references = test_set.references
    split = test_set.split.name if test_set.split else None
    form = text_form_of(folder.manifest)
    tokenizer = options.tokenize or tokenizer_for(folder.manifest.info(TranslationInfo).bleu_tokenizer, references[0])
    scorer = Scorer(tokenizer, options.lowercase or form.tokenised)
    prepared = [[form.prepare(line, side=1) for line in lines] for lines in references]
    assert isinstance(folder.vocabulary, Subwords)
    warn_of_unwritable(folder.vocabulary, "the references", prepared[0])
    for number, lines in enumerate(references, 1):
        warn_of_slips(sources, lines, f"the '{split}' split" if split else f"the input and reference {number}")

    output = as_path(options.output, "output") if options.output else None
    with results_file(output, *test_set.files) if output else contextlib.nullcontext() as file:
        texts, as_written = zip(*translate(), strict=True)
        if file:
            file.writelines(f"{text}\n" for text in texts)

    metrics = TranslationMetrics(
        **scorer(texts, references),
        tokenized_bleu=tokenized_bleu(as_written, prepared) if form.tokenised else None,
        split=split,
        beam=options.beam,
        length_penalty=options.length_penalty,
        by_sentence=not folder.manifest.text_form,
    )
    return Evaluation(metrics=metrics, outputs=list(texts), references=list(references[0]))
