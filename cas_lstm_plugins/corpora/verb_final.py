"""A generated corpus: German-like sentences with verb-final clauses, and their English.

Translating it takes reordering, case and gender agreement, and memory: a relative clause may stand between a subject
and its verb, and hold another relative clause.
"""

import random
from collections.abc import Iterator
from pathlib import Path

_SIZES = {"train": 12000, "valid": 300, "test": 500}

_Phrase = tuple[str, str]


def _words(text: str) -> list[_Phrase]:
    return [(german, english) for german, _, english in (entry.partition(":") for entry in text.split())]


_NOUNS = {
    "m": _words("Hund:dog Vogel:bird Lehrer:teacher Bäcker:baker Fuchs:fox König:king Koch:cook Maler:painter"),
    "f": _words("Katze:cat Frau:woman Maus:mouse Ärztin:doctor Ziege:goat Tante:aunt Eule:owl Ente:duck"),
    "n": _words("Kind:child Pferd:horse Mädchen:girl Schaf:sheep Huhn:hen Kamel:camel Lamm:lamb Schwein:pig"),
}
_ADJECTIVES = _words("klein:small alt:old jung:young müd:tired klug:clever groß:big still:quiet mutig:brave")
_VERBS = _words(
    "sieht:sees hört:hears sucht:seeks findet:finds ruft:calls kennt:knows liebt:loves malt:paints "
    "besucht:visits weckt:wakes trägt:carries grüßt:greets"
)
_ADVERBS = _words("oft:often nie:never selten:rarely immer:always")
_SPEAKERS = _words("Ich:I Wir:We")
_SAYING = _words("glaub:believe hoff:hope sag:say denk:think")
# The article, which is also the relative pronoun, and the adjective's ending: as subject, then as object.
_FORMS = {"m": (("der", "e"), ("den", "en")), "f": (("die", "e"),) * 2, "n": (("das", "e"),) * 2}


def _noun_phrase(draw: random.Random, is_object: bool, depth: int) -> _Phrase:
    gender = draw.choice("mfn")
    (article, ending), (german, english) = _FORMS[gender][is_object], draw.choice(_NOUNS[gender])
    if draw.random() < 0.4:
        adjective = draw.choice(_ADJECTIVES)
        german, english = f"{adjective[0]}{ending} {german}", f"{adjective[1]} {english}"
    if depth and draw.random() < 0.25:
        clause = _predicate(draw, depth - 1)
        german, english = f"{german}, {_FORMS[gender][0][0]} {clause[0]},", f"{english} that {clause[1]}"
    return f"{article} {german}", f"the {english}"


def _predicate(draw: random.Random, depth: int) -> _Phrase:
    thing, verb = _noun_phrase(draw, True, depth), draw.choice(_VERBS)
    if draw.random() < 0.3:
        adverb = draw.choice(_ADVERBS)
        verb = f"{adverb[0]} {verb[0]}", f"{adverb[1]} {verb[1]}"
    return f"{thing[0]} {verb[0]}", f"{verb[1]} {thing[1]}"


def sentence_pairs(seed: int = 1) -> Iterator[_Phrase]:
    """An endless supply of different pairs."""
    draw, seen = random.Random(seed), set()
    while True:
        speaker, saying = draw.choice(_SPEAKERS), draw.choice(_SAYING)
        subject, predicate = _noun_phrase(draw, False, 2), _predicate(draw, 1)
        german = f"{speaker[0]} {saying[0]}{'e' if speaker[0] == 'Ich' else 'en'}, dass {subject[0]} {predicate[0]}."
        if german not in seen:
            seen.add(german)
            yield german, f"{speaker[1]} {saying[1]} that {subject[1]} {predicate[1]}."


def write(folder: Path) -> None:
    """Write {train,valid,test}.{de,en}. No sentence is in two splits."""
    pairs = sentence_pairs()
    for split, size in _SIZES.items():
        sides = zip(*(next(pairs) for _ in range(size)), strict=True)
        for language, lines in zip(("de", "en"), sides, strict=True):
            (folder / f"{split}.{language}").write_bytes("".join(f"{line}\n" for line in lines).encode())
