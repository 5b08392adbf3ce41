"""A language model's vocabulary and text form as a plain `tokenizer.json`, which gives the same token numbers.

Its regular expressions are Oniguruma's. There `\\K` leaves what was matched so far in the text, so a pattern that
ends in it inserts. That is how a replacement, which cannot refer to groups, puts a space between two tokens.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.vocabularies import units
from cas_lstm_plugins.text.vocabularies.subwords import BYTE_VALUES, EOS, PAD, SPECIALS, UNK, WORD_START, Subwords
from cas_lstm_plugins.text.vocabularies.symbols import ClassedWords
from cas_lstm_plugins.text.vocabularies.units import Vocabulary, WordForm, prepare

# Hugging Face reads a special symbol's name as that symbol wherever it stands. To our models "</s>" is text, and
# corpora have it, so the symbols go by other names.
SPECIAL_NAMES = ["<|unused|>", "<|padding|>", "<|endoftext|>", "<|unknown|>"]
_BYTE_ORDER_MARK = "\ufeff"
_LAST_SPACE = 0x3000  # of Unicode's white space and SentencePiece's markers


def _refusal(reason: str, remedy: str) -> UserError:
    return UserError(
        f"No Hugging Face tokeniser gives this model's tokens exactly: {reason}. {remedy}, or leave out --format."
    )


def _replace(pattern: str, text: str) -> normalizers.Normalizer:
    return normalizers.Replace(Regex(pattern), text)


def _any_of(characters: Iterable[str]) -> str:
    return "[" + "".join(rf"\x{{{ord(character):x}}}" for character in characters) + "]"


def _tidying(unit: str) -> list[normalizers.Normalizer]:
    """`units.prepare`. A text that is one space and nothing else stays, since tools ask so how a word starts."""
    candidates = [*map(chr, range(_LAST_SPACE + 1)), _BYTE_ORDER_MARK]
    spaces = _any_of(character for character in candidates if prepare(f"a{character}b", unit) == "a b")
    stripped = _any_of(character for character in candidates if not prepare(character, unit))
    return [
        _replace(rf"(?!\A \z)(?:\A{stripped}+|(?<!{stripped}){stripped}+\z)", ""),
        normalizers.Replace(_BYTE_ORDER_MARK, ""),
        normalizers.NFC(),
        _replace(rf"{spaces}+", " "),
    ]


def _splitting_punctuation() -> list[normalizers.Normalizer]:
    """Our own patterns, which see a word at a time, made to stop at spaces."""

    def in_a_line(pattern: str) -> str:
        pattern = pattern.replace(units.LETTER, units.LETTER.replace("]", r"\x20]"))
        return pattern.replace("(?P<mark>", r"(?!\x20)(?<mark>").replace("(?P=mark)", r"\k<mark>")

    # Where case is ignored, Oniguruma takes a ligature for "st", and does not take a dotted capital for "i".
    token = in_a_line(units.TOKEN.pattern).replace("|st|", "|s(?-i:[tT])|").replace("|inc|", "|(?-i:[iI\u0130])nc|")
    contraction = in_a_line(units.CONTRACTION.pattern).removesuffix("$")
    return [
        *(normalizers.Replace(chr(curly), chr(plain)) for curly, plain in units.STRAIGHT_QUOTES.items()),
        _replace(rf"(?ix:{token})\K", " "),
        _replace(rf"(?=(?i:{contraction}) )", " "),
    ]


def _final_sigma(sigma: str, among: str) -> normalizers.Normalizer:
    """Unicode's rule for a word's last sigma, which `str.lower` has and Hugging Face lacks. `among` is a script."""
    cased = rf"[\p{{{among}}}&&\p{{Cased}}&&\P{{Case_Ignorable}}]"
    ignored = rf"[\p{{{among}}}&&\p{{Case_Ignorable}}]*"
    return _replace(rf"{cased}{ignored}\K{sigma}(?!{ignored}{cased})", "\u03c2")


@functools.cache
def _folded_further() -> dict[str, list[str]]:
    """The small letters that `str.casefold` changes, by what they become."""
    letters = defaultdict(list)
    for letter in map(chr, range(sys.maxunicode + 1)):
        if letter.casefold() != letter and letter.lower() == letter:
            letters[letter.casefold()].append(letter)
    return letters


def _case_folding() -> list[normalizers.Normalizer]:
    """`fold_case`, step by step."""
    return [
        normalizers.Lowercase(),
        *(_replace(_any_of(letters), folded) for folded, letters in _folded_further().items()),
        normalizers.Replace("\u0131", "i"),
        normalizers.Replace("i\u0307", "i"),
        normalizers.NFD(),
        _replace(r"\p{Greek}\K\p{Mn}+", ""),
        _final_sigma("\u03c3", among="Greek"),
    ]


def _normalizer(unit: str, form: WordForm) -> normalizers.Normalizer:
    """`WordForm.prepare`."""
    changes = _splitting_punctuation() if form.split_punctuation else []
    if form.fold_case:
        changes += _case_folding()
    elif form.lowercase:
        changes += [_final_sigma("\u03a3", among="Any"), normalizers.Lowercase()]
    tidying = [] if unit == "byte" else _tidying(unit)
    return normalizers.Sequence([*tidying, *changes, *tidying] if changes else tidying)


def _numbers(pieces: Sequence[str]) -> dict[str, int]:
    """Every symbol's number, given the spelling of the ordinary ones."""
    if taken := set(SPECIAL_NAMES).intersection(pieces):
        raise _refusal(f"its vocabulary has the word {min(taken)}, which is a symbol there", "Train on text without it")
    return {piece: number for number, piece in enumerate([*SPECIAL_NAMES, *pieces])}


def _of_words(vocabulary: Vocabulary) -> Tokenizer:
    if isinstance(vocabulary, ClassedWords):
        raise _refusal("it reads a rare word as a class of its spelling", "Preprocess without --protocol")
    words = [vocabulary.surface([number]).removeprefix(" ") for number in range(SPECIALS, len(vocabulary.pieces))]
    tokenizer = Tokenizer(models.WordLevel(_numbers(words), unk_token=SPECIAL_NAMES[UNK]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokenizer.decoder = decoders.Replace(Regex(r"\A"), " ")
    return tokenizer


def _of_characters(vocabulary: Vocabulary) -> Tokenizer:
    characters = [piece.replace(WORD_START, " ") for piece in vocabulary.pieces[SPECIALS:]]
    tokenizer = Tokenizer(models.BPE(_numbers(characters), merges=[], unk_token=SPECIAL_NAMES[UNK]))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _of_bytes(vocabulary: Vocabulary) -> Tokenizer:
    spelling = bytes_to_unicode()
    pieces = [spelling[BYTE_VALUES[piece]] for piece in vocabulary.pieces[SPECIALS:]]
    tokenizer = Tokenizer(models.BPE(_numbers(pieces), merges=[], unk_token=SPECIAL_NAMES[UNK]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _of_subwords(vocabulary: Vocabulary) -> Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    assert isinstance(vocabulary, Subwords)
    stored = ModelProto.FromString(vocabulary.serialized)
    if len(stored.pieces) > len(vocabulary.pieces):
        raise _refusal("its vocabulary undoes the merges that give rare subwords", "Preprocess without --vocab-from")
    if stored.trainer_spec.model_type != stored.trainer_spec.BPE:
        raise _refusal(
            "unigram subwords can tie, as '.' + '...' does with '...' + '.', and SentencePiece's rounding then decides",
            "Preprocess with --subword-algorithm bpe",
        )
    numbers = _numbers(vocabulary.pieces[SPECIALS:])
    # SentencePiece keeps no merges. It joins whichever neighbours spell the piece with the highest score.
    learnt = [entry for entry in stored.pieces if entry.type == entry.NORMAL]
    pieces = [entry.piece for entry in sorted(learnt, key=lambda entry: -entry.score)]
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in numbers and right in numbers]
    tokenizer = Tokenizer(
        models.BPE(numbers, merges, unk_token=SPECIAL_NAMES[UNK], fuse_unk=True, byte_fallback=vocabulary.has_bytes)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(WORD_START, prepend_scheme="always")
    tokenizer.decoder = decoders.Sequence([decoders.Replace(WORD_START, " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


_BY_UNIT = {"word": _of_words, "char": _of_characters, "byte": _of_bytes, "subword": _of_subwords}


def tokenizer_of(vocabulary: Vocabulary, unit: str, form: WordForm, limit: int) -> TokenizersBackend:
    """A tokeniser that puts the start symbol, which is the end of a line, before each text.

    Decoded words have a space before them, the first too: `pipeline` decodes a continuation apart from its prompt.

    Args:
        vocabulary: The model's.
        unit: What a token is.
        form: What the model does to raw text first.
        limit: The most tokens that the model takes.

    Raises:
        UserError: No such tokeniser would give exactly our tokens.
    """
    tokenizer = _BY_UNIT[unit](vocabulary)
    tokenizer.normalizer = _normalizer(unit, form)
    # `lstrip` tells minicons that the end of a line also ends a word. To a model of bytes, a space before it is text.
    end = AddedToken(SPECIAL_NAMES[EOS], special=True, lstrip=unit != "byte")
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[end.content, "$A"], pair=[end.content, "$A", end.content, "$B"], special_tokens=[(end.content, EOS)]
    )
    return TokenizersBackend(
        tokenizer_object=tokenizer,
        bos_token=end,
        eos_token=end,
        pad_token=SPECIAL_NAMES[PAD],
        unk_token=SPECIAL_NAMES[UNK],
        model_max_length=limit,
        model_input_names=["input_ids", "attention_mask"],
    )
