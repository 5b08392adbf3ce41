"""Setting up our processes: children that end with their parent and not before it, and a quick start and exit."""

import atexit
import builtins
import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import os
import pickle
import platform
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_Result = TypeVar("_Result")
_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h, as is the next
_M_MMAP_THRESHOLD = -3
_MALLOC_SETTINGS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
_GIBIBYTE = 1 << 30
Announce = Callable[[str], None]  # is told each stage of a long job, to show as progress


def collect_garbage_rarely() -> None:
    """For a program of ours. A full collection scans all of torch's and fairseq's objects, and finds next to nothing.

    Imports would set off several, and the exit one more. Young objects are collected as often as before.
    """
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, 1000)
    atexit.register(gc.freeze)


class _Deferred:
    """Stands for a module, or a name in one, and imports it when it is first called."""

    def __init__(self, module: str, names: tuple[str, ...] = ()) -> None:
        self._module = module
        self._names = names

    def __getattr__(self, name: str) -> "_Deferred":
        if name.startswith("_"):  # `inspect`, `copy` and others probe for special attributes
            raise AttributeError(name)
        return _Deferred(self._module, (*self._names, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        found: Any = builtins.__import__(self._module, fromlist=self._names[:1])
        for name in self._names:
            found = getattr(found, name)
        return found(*args, **kwargs)


def import_quickly(package: str, deferred: Collection[str] = ()) -> None:
    """Import a large package, which gets what it takes from the `deferred` modules only when it first calls that.

    Only its own `from ... import` statements get stand-ins, and `sys.modules` never holds one.
    """
    if package in sys.modules:
        return
    stock_import = builtins.__import__

    def import_or_defer(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> Any:
        if name in deferred and fromlist and (globals or {}).get("__name__", "").startswith(f"{package}."):
            return _Deferred(name)
        return stock_import(name, globals, locals, fromlist, level)

    was_collecting = gc.isenabled()
    gc.disable()  # an import makes many objects and no garbage, and the collector would scan them again and again
    vars(builtins)["__import__"] = import_or_defer if deferred else stock_import
    try:
        importlib.import_module(package)
    finally:
        builtins.__import__ = stock_import
        if was_collecting:
            gc.enable()


def import_nltk() -> None:
    """Call this before importing from NLTK. Most of its start goes on libraries that its text tools never call."""
    parts_of_sklearn = ("sklearn", "sklearn.datasets", "sklearn.feature_extraction", "sklearn.preprocessing")
    import_quickly("nltk", deferred=("scipy", "scipy.stats", "scipy.stats.stats", *parts_of_sklearn))
    vars(sys.modules["nltk.metrics.scores"])["betai"] = None  # as NLTK would have found: SciPy no longer has it


def end_with_parent() -> None:
    """End this `multiprocessing` worker when its parent ends. Unlike `die_with`, it outlasts the starting thread."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def die_with(parent: int) -> None:
    """Have this process killed when its parent, which has this id, ends. Only Linux can do that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:  # it ended before the line above
            os._exit(1)


def python_command(module: str, function: str) -> list[str]:
    """Runs a function of this package in a new interpreter, which imports nothing from the working directory."""
    path = f"sys.path[:] = [{str(Path(__file__).parent.parent)!r}, *filter(None, sys.path)]"
    return [sys.executable, "-u", "-c", f"import sys; {path}; from {module} import {function}; {function}()"]


def call_in_child(function: Callable[..., _Result], *arguments: object) -> _Result:
    """For a long call into C++, during which Python could not act on a signal. A child can be killed."""
    call = pickle.dumps((os.getpid(), function, arguments))
    child = subprocess.run(python_command(__name__, "answer_call"), input=call, capture_output=True, check=False)
    if child.returncode == -signal.SIGKILL:  # what the kernel does when memory runs out
        raise MemoryError
    if child.returncode:
        raise RuntimeError(child.stderr.decode(errors="replace"))
    return pickle.loads(child.stdout)


def answer_call() -> None:
    """The child's side of `call_in_child`."""
    parent, function, arguments = pickle.load(sys.stdin.buffer)
    die_with(parent)
    with os.fdopen(sys.stdout.fileno(), "wb") as answer:
        pickle.dump(function(*arguments), answer)


@contextlib.contextmanager
def blocking_stop_signals() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM from this thread during the block, and for good from children that it starts."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def obey_only_parent(worker_id: int) -> None:
    """A data loader's `worker_init_fn`, for Linux: ignore Ctrl-C and SIGTERM unless the parent sent them.

    The parent's must still count, since that is how it ends the workers that are left when it exits.
    """

    def watch() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=watch, daemon=True).start()


def keep_freed_memory() -> None:
    """glibc hands large buffers back to the kernel, so every update would fault its logits in again, page by page."""
    if platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in _MALLOC_SETTINGS):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _GIBIBYTE)
    libc.mallopt(_M_TRIM_THRESHOLD, _GIBIBYTE)
