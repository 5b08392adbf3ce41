"""The corpora that `casctl download` knows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cas_lstm_plugins.corpora import verb_final


@dataclass(frozen=True)
class Remote:
    """A gzipped text file."""

    url: str
    sha256: str


@dataclass(frozen=True)
class Corpus:
    credit: str
    files: Mapping[str, Remote] = field(default_factory=dict)  # by the name that each gets here
    generate: Callable[[Path], None] | None = None


def _multi30k(name: str, sha256: str) -> Remote:
    return Remote(f"https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/raw/{name}.gz", sha256)


CORPORA: Mapping[str, Corpus] = {
    "verb-final": Corpus("Generated here: German-like verb-final clauses and their English", generate=verb_final.write),
    "multi30k": Corpus(
        "Multi30k, by Elliott, Frank, Sima'an and Specia (2016), with English from Flickr30k (Young et al., 2014)",
        {
            "train.de": _multi30k("train.de", "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6"),
            "train.en": _multi30k("train.en", "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f"),
            "valid.de": _multi30k("val.de", "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a"),
            "valid.en": _multi30k("val.en", "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28"),
            "test.de": _multi30k(
                "test_2016_flickr.de", "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8"
            ),
            "test.en": _multi30k(
                "test_2016_flickr.en", "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9"
            ),
        },
    ),
}
