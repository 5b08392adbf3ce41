"""Fixtures that need fairseq: small corpora, and models trained on them."""

import io
import itertools
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest

import cas_lstm_plugins
from cas_lstm_plugins.corpora import verb_final
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.families.translation.preprocess import TranslationOptions, preprocess_translation
from cas_lstm_plugins.plugin import calls
from cas_lstm_plugins.text.vocabularies.symbols import Symbols
from cas_lstm_plugins.training.config import TrainConfig
from cas_lstm_plugins.training.launch import train
from cas_lstm_plugins.training.plan import plan_training
from casctl import app
from tests.helpers import command_server

cas_lstm_plugins.register()


@pytest.fixture(scope="session")
def forked_trainers():
    """Trainers that this process starts are forked from one that has done the imports. Gives the clients' folder."""
    with (
        tempfile.TemporaryDirectory() as name,
        command_server.serving(Path(name)),
        command_server.forked_trainers(Path(name)),
    ):
        yield Path(name)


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
    return once("with space, é", lambda out: preprocess_translation(corpus, out, TranslationOptions(vocab_size=700)))


@pytest.fixture(scope="session")
def fit(data, forked_trainers):
    """Trains as `casctl train` does. Words after the folder are fairseq flags."""

    def fit(out, *flags, data=data, arch="cas_lstm_tiny", **options):
        return train(plan_training(TrainConfig(data=data, arch=arch, out=out, fairseq_flags=flags, **options)))

    return fit


@pytest.fixture(scope="session")
def run(fit, once):
    """A run that has learnt the corpus. Tests copy it before they change it."""
    return once("Tom's rün", lambda out: fit(out, "--max-tokens", "400", max_epochs=12, patience=0))


@pytest.fixture(scope="session")
def lm_data(corpus, once):
    """The corpus's English side, by words."""
    files = {split: paths[1] for split, paths in corpus.items()}
    return once("words", lambda out: preprocess_lm(files, out, LMOptions(unit="word")))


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
def build_for_fairseq():
    """An architecture's registered model, for a dictionary of `words` besides the special symbols."""
    from fairseq.models import ARCH_CONFIG_REGISTRY

    def build(arch, words=16, task=None, **options):
        args = Namespace(arch=arch, **options)
        ARCH_CONFIG_REGISTRY[arch](args)
        return calls.build_model(args, Symbols("word", map(str, range(words))).pieces, task or {})

    return build


@pytest.fixture(scope="session")
def build(build_for_fairseq):
    """The plain model inside that."""
    return lambda *args, **options: build_for_fairseq(*args, **options).plain


@pytest.fixture
def casctl(monkeypatch, capsys, forked_trainers):
    """Runs a command in this process, and gives its `out` and `err`."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # or main() would set them for good
        monkeypatch.setenv(cache, "1024")

    def call(*words, stdin=b"", status=0):
        monkeypatch.setattr(sys, "argv", ["casctl", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        with pytest.raises(SystemExit) as stopped:
            app.main()
        captured = capsys.readouterr()
        assert stopped.value.code == status, captured.err
        return SimpleNamespace(out=captured.out, err=captured.err)

    return call
