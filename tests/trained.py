"""Fixtures that need fairseq: small corpora, and models trained on them."""

import itertools
import shutil
from argparse import Namespace

import filelock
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
def once(tmp_path_factory, pytestconfig):
    """Gives the folder `name` after `make(folder)`, which only the first worker to ask has to run."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "once"

    def once(name, make):
        home = root / name
        root.mkdir(exist_ok=True)
        with filelock.FileLock(root / f"{name}.lock"):
            if not (home / "done").exists():
                shutil.rmtree(home, ignore_errors=True)  # what a failed try left
                home.mkdir()
                make(home / name)
                (home / "done").touch()
        return home / name

    return once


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
def data(corpus, once):
    return once("with space, é", lambda out: preprocess_translation(corpus, out, Options(vocab_size=700)))


@pytest.fixture(scope="session")
def fit(data):
    """Trains as `casctl train` does. Words after the folder are fairseq flags."""

    def fit(out, *flags, data=data, arch="cas_lstm_tiny", **options):
        return train(plan_training(Request(data, arch, out, fairseq_flags=flags, **options)))

    return fit


@pytest.fixture(scope="session")
def run(fit, once):
    """A run that has learnt the corpus. Tests copy it before they change it."""
    return once("Tom's rün", lambda out: fit(out, "--max-tokens", "400", max_epochs=12, patience=0))


@pytest.fixture(scope="session")
def lm_data(corpus, once):
    """The corpus's English side, by words."""
    return once("words", lambda out: preprocess_lm({split: paths[1] for split, paths in corpus.items()}, out))


@pytest.fixture(scope="session")
def lm_run(fit, lm_data, once):
    return once("lm", lambda out: fit(out, data=lm_data, arch="stack_transformer_lm_tiny", max_epochs=8))


@pytest.fixture(scope="session")
def stack_run(fit, once):
    """A stack transformer that has begun to translate the corpus."""
    flags = ["--max-tokens", "400", "--length-limit", "40"]
    return once("stack", lambda out: fit(out, *flags, arch="stack_transformer_tiny", max_epochs=8))


@pytest.fixture(scope="session")
def raw_run(fit, once):
    """A run that has learnt next to nothing, and so rambles and misspells."""
    return once("raw", lambda out: fit(out, "--decoder-cell", "lstm", max_updates=2))


@pytest.fixture(scope="session")
def stream_run(fit, lm_data, once):
    """A Mogrifier that has averaged its weights from update 121, in its second epoch."""
    flags = ["--average-after", "120", "--average-patience", "0", "--valid-streams", "1", "--l2-penalty", "1e-4"]
    return once("stream", lambda out: fit(out, *flags, data=lm_data, arch="mogrifier_lm_tiny", max_updates=150))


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
