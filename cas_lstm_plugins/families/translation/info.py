"""What a translation folder holds besides the common parts: its languages, lengths and tags, and its files' names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cas_lstm_plugins.corpora.protocols import Pair
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.translation.habits import Habits, learn_habits
from cas_lstm_plugins.records import optional
from cas_lstm_plugins.storage import data_folder
from cas_lstm_plugins.storage.manifest import Manifest
from cas_lstm_plugins.storage.model_folder import ModelFolder
from cas_lstm_plugins.text.files.reading import composed, read_lines
from cas_lstm_plugins.text.vocabularies.subwords import tags_among, tidy
from cas_lstm_plugins.text.vocabularies.text_forms import TextForm, text_form
from cas_lstm_plugins.text.vocabularies.units import Vocabulary

TASK = "translation"
TAGS = "source-tags"  # the ending of a stored split's tags, one a line; no language has such a code

Tags = Sequence[str | None] | None  # those that a model was trained with; None among them stands for untagged text


@dataclass(frozen=True, kw_only=True)
class TranslationInfo:
    languages: list[str]  # the source, then the target
    max_length: int  # subwords, above which a training pair was dropped
    longest_source: int  # subwords, in training
    bleu_tokenizer: str | None = None  # sacreBLEU's; older folders have none
    sentence_ends: str | None = None  # the characters that end a sentence; by default every script's
    habits: Habits | None = optional()  # of the source text; older folders have none, and nor do a protocol's
    tags: list[str | None] | None = optional()  # see `Tags`


def choose_tag(known: Tags, given: str | None, remedy: str = "Give --tag") -> str | None:
    """The tag to use. With none given, that is none if some training text had none, and else the only one."""
    names = [name for name in known or () if name]
    if given is not None:
        if not names:
            raise UserError(f"There is no tag '{given}', since the training text has no tags. Leave out --tag.")
        if not isinstance(given, str) or composed(given) not in names:
            raise UserError(f"Unknown tag '{given}'. The training text has: {', '.join(names)}.")
        return composed(given)
    if not known or None in known:
        return None
    if len(names) > 1:
        raise UserError(f"All the training text has a tag, so a source needs one. {remedy}: {', '.join(names)}.")
    return names[0]


def tag_tokens(vocabulary: Vocabulary, known: Tags, given: str | None) -> list[int]:
    """What goes before each source: the token of the tag that `choose_tag` finds, if it finds one."""
    name = choose_tag(known, given)
    return [tags_among(vocabulary.pieces)[name]] if name else []


def known_tags(data: Manifest, *earlier: Manifest) -> list[str | None] | None:
    """Those of a model that learns from `data`. It keeps its parent's, but only `data` says if it takes none."""
    own = data.info(TranslationInfo).tags or [None]
    inherited = [name for manifest in earlier for name in manifest.info(TranslationInfo).tags or () if name]
    tags = list(dict.fromkeys([*own, *inherited]))
    return tags if any(tags) else None


def stored_tags(folder: Path, split: str, count: int) -> list[str | None]:
    """The tag of each of an evaluation split's `count` sources."""
    path = data_folder.text_path(folder, split, TAGS)
    tags = [name or None for name in (data_folder.stored_lines(path) if path.is_file() else [""] * count)]
    if len(tags) != count:
        raise UserError(f"{path} has been changed. Preprocess the text again.")
    return tags


def text_form_of(manifest: Manifest) -> TextForm:
    return text_form(manifest.text_form, manifest.info(TranslationInfo).languages)


def binary_prefixes(folder: Path, split: str, languages: Sequence[str]) -> list[Path]:
    """For each side, the path of its `.bin` and `.idx` files less that ending."""
    return [folder / f"{split}.{'-'.join(languages)}.{language}" for language in languages]


def stored_pairs(folder: Path, split: str, languages: Sequence[str]) -> list[Pair]:
    """The untouched text of an evaluation split."""
    sources, targets = (
        list(read_lines(path, compose=False)) for path in data_folder.text_paths(folder, split, languages)
    )
    if len(sources) != len(targets):
        raise UserError(
            f"The two sides of '{split}' in {folder / data_folder.TEXT} have been changed. Preprocess the text again."
        )
    return list(zip(sources, targets, strict=True))


def habits_of(model: ModelFolder) -> Habits | None:
    """Those that the model has stored. Failing that, its validation text is the best sample of its training text."""
    info = model.manifest.info(TranslationInfo)
    paths = data_folder.text_paths(model.vocabulary_folder, "valid", info.languages)
    if info.habits or model.manifest.text_form or not all(map(Path.is_file, paths)):
        return info.habits
    pairs = [(tidy(source), tidy(target)) for source, target in zip(*map(read_lines, paths), strict=False)]
    return learn_habits(pairs, len(pairs), info.languages[0], info.sentence_ends)
