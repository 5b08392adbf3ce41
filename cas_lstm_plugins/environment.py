"""Facts about this installation."""

import os
import platform
import stat
import tempfile
from importlib import metadata
from pathlib import Path

import cas_lstm_plugins

FAIRSEQ_DISTRIBUTIONS = ("ve-fairseq", "fairseq-fixed", "fairseq-built", "fairseq")
_LIBRARIES = (
    "torch",
    "numpy",
    "numba",
    "triton",
    "hydra-core",
    "omegaconf",
    "sentencepiece",
    "sacrebleu",
    "tensorboard",
)


def user_dir() -> Path:
    """The folder for fairseq's --user-dir. Not resolved: fairseq accepts only the spelling that Python imported."""
    return Path(cas_lstm_plugins.__file__).parent.absolute()


def cache_folder() -> Path:
    """For what can be fetched or computed again. It may not exist yet."""
    import pooch

    return Path(os.environ.get("CAS_CACHE") or pooch.os_cache("cas-lstm-plugins"))


def local_cache_folder() -> Path:
    """Among this machine's temporary files, where a home folder may be on a network. Only this user can write in it."""
    folder = Path(tempfile.gettempdir(), f"cas-lstm-plugins-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
        return folder
    return Path(tempfile.mkdtemp(prefix=folder.name))  # somebody else could have put code there


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def versions() -> dict[str, str]:
    """Python, this package, and those of its main dependencies that are installed."""
    found = {"python": platform.python_version(), "cas-lstm-plugins": cas_lstm_plugins.__version__}
    for name in (*FAIRSEQ_DISTRIBUTIONS, *_LIBRARIES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found
