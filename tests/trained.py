"""Fixtures that need fairseq: small corpora, and models trained on them."""

import itertools
from argparse import Namespace

import pytest

import cas_lstm_plugins
from cas_lstm_plugins.corpora import verb_final
from cas_lstm_plugins.corpora.symbols import Symbols
from cas_lstm_plugins.pipeline.building import fairseq_dictionary
from cas_lstm_plugins.pipeline.preprocess import Options, preprocess_translation
from cas_lstm_plugins.pipeline.preprocess_lm import preprocess_lm
from cas_lstm_plugins.pipeline.training.launch import train
from cas_lstm_plugins.pipeline.training.plan import Request, plan_training

cas_lstm_plugins.register()


@pytest.fixture(scope="session")
def write_pairs():
    def write(prefix, pairs):
        paths = prefix.with_suffix(".de"), prefix.with_suffix(".en")
        for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
            path.write_bytes("".join(f"{line}\n" for line in lines).encode())
        return paths

    return write


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, write_pairs):
    """(source, target) files by split: sentences with no relative clause, which are quick to learn."""
    folder = tmp_path_factory.mktemp("corpus")
    pairs = (pair for pair in verb_final.sentence_pairs() if pair[0].count(",") == 1)
    sizes = {"train": 1500, "valid": 40, "test": 40}
    return {split: write_pairs(folder / split, itertools.islice(pairs, size)) for split, size in sizes.items()}


@pytest.fixture(scope="session")
def data(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "with space, é"
    preprocess_translation(corpus, folder, Options(vocab_size=700))
    return folder


@pytest.fixture(scope="session")
def fit(data):
    """Trains as `casctl train` does. Words after the folder are fairseq flags."""

    def fit(out, *flags, data=data, arch="cas_lstm_tiny", **options):
        return train(plan_training(Request(data, arch, out, fairseq_flags=flags, **options)))

    return fit


@pytest.fixture(scope="session")
def run(fit, tmp_path_factory):
    """A run that has learnt the corpus. Tests copy it before they change it."""
    folder = tmp_path_factory.mktemp("run") / "Tom's rün"
    fit(folder, "--max-tokens", "400", max_epochs=12, patience=0)
    return folder


@pytest.fixture(scope="session")
def lm_data(corpus, tmp_path_factory):
    """The corpus's English side, by words."""
    folder = tmp_path_factory.mktemp("data") / "lm"
    preprocess_lm({split: paths[1] for split, paths in corpus.items()}, folder)
    return folder


@pytest.fixture(scope="session")
def lm_run(fit, lm_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "lm"
    fit(folder, data=lm_data, arch="stack_transformer_lm_tiny", max_epochs=8)
    return folder


@pytest.fixture(scope="session")
def stack_run(fit, tmp_path_factory):
    """A stack transformer that has begun to translate the corpus."""
    folder = tmp_path_factory.mktemp("run") / "stack"
    fit(folder, "--max-tokens", "400", "--length-limit", "40", arch="stack_transformer_tiny", max_epochs=8)
    return folder


@pytest.fixture(scope="session")
def raw_run(fit, tmp_path_factory):
    """A run that has learnt next to nothing, and so rambles and misspells."""
    folder = tmp_path_factory.mktemp("run") / "raw"
    fit(folder, "--decoder-cell", "lstm", max_updates=2)
    return folder


@pytest.fixture(scope="session")
def stream_run(fit, lm_data, tmp_path_factory):
    """A Mogrifier that has averaged its weights from update 121, in its second epoch."""
    folder = tmp_path_factory.mktemp("run") / "stream"
    flags = ["--average-after", "120", "--average-patience", "0", "--valid-streams", "1", "--l2-penalty", "1e-4"]
    fit(folder, *flags, data=lm_data, arch="mogrifier_lm_tiny", max_updates=150)
    return folder


@pytest.fixture(scope="session")
def build():
    """An architecture's model, for a dictionary of `words` besides the special symbols."""
    from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_REGISTRY

    def build(arch, words=16, task=None, **options):
        dictionary, args = fairseq_dictionary(Symbols("word", map(str, range(words)))), Namespace(**options)
        ARCH_CONFIG_REGISTRY[arch](args)
        task = Namespace(source_dictionary=dictionary, target_dictionary=dictionary, **task or {})
        return ARCH_MODEL_REGISTRY[arch].build_model(args, task)

    return build
