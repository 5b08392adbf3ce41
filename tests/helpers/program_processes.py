"""Interprets each program of a cooperative kernel in a process of its own, on shared memory.

At equal speeds a missing barrier stays hidden. So the processes take turns, and each runs as far ahead of the others
as the barriers let it: until it ends, or finds that it has to wait. No clock is involved, so every run is the same.
"""

import multiprocessing
import os
import traceback

import torch
from triton.runtime import interpreter

from cas_lstm_plugins.ops.backends import root_cause
from cas_lstm_plugins.ops.launching import Kernel

_MOST_POLLS = 5  # in a row by one program; every other program has had a turn after each


def tensors_in(arguments):
    """The tensors among a kernel's arguments, with those in its named tuples."""
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from tensors_in(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


def _become_program(index, programs, scheduler):
    """Make this process's interpreter run one program of the grid, and hand over its turn whenever it polls."""
    builder = interpreter.interpreter_builder
    builder.set_grid_dim = lambda *_: setattr(builder, "grid_dim", (programs, 1, 1))
    builder.set_grid_idx = lambda *_: setattr(builder, "grid_idx", (index, 0, 0))
    atomic = builder.create_atomic_rmw
    polls = 0

    def atomic_in_turn(operation, pointer, value, *rest):
        nonlocal polls
        polls = 0 if value.data.any() else polls + 1
        assert polls <= _MOST_POLLS, "the programs wait for each other for ever"
        if polls:
            scheduler.send("waiting")
            scheduler.recv()
        return atomic(operation, pointer, value, *rest)

    builder.create_atomic_rmw = atomic_in_turn


def _fork_program(index, programs, launch):
    """Returns the new process's id, and the pipe on which to give it turns."""
    pipe, scheduler = multiprocessing.Pipe()
    if process := os.fork():
        scheduler.close()
        return process, pipe
    try:
        pipe.close()
        torch.set_num_threads(1)
        _become_program(index, programs, scheduler)
        scheduler.recv()
        launch()
        scheduler.send("done")
    except Exception as failure:
        traceback.print_exc()
        scheduler.send(root_cause(failure))
    finally:
        os._exit(0)


def _run_in_turns(programs, launch):
    children = [_fork_program(index, programs, launch) for index in range(programs)]
    waiting = [pipe for _, pipe in children]
    failures = []
    while waiting:
        pipe = waiting.pop(0)
        pipe.send("go")
        reply = pipe.recv()
        if reply == "waiting":
            waiting.append(pipe)
        elif reply != "done":
            failures.append(reply)
    for process, _ in children:
        os.waitpid(process, 0)
    assert not failures, failures[0]


def use_processes(monkeypatch, processors):
    """Give the CPU this many processors. Returns a list that gains the number of programs of each such launch."""
    launch = Kernel.__call__
    launches = []

    def launch_in_processes(kernel, programs, *arguments, **constants):
        if programs == 1 or not constants.get("launch_cooperative_grid"):
            return launch(kernel, programs, *arguments, **constants)
        launches.append(programs)
        for tensor in tensors_in(arguments):
            tensor.share_memory_()
        return _run_in_turns(programs, lambda: launch(kernel, 1, *arguments, **constants))

    monkeypatch.setattr(Kernel, "__call__", launch_in_processes)
    monkeypatch.setattr("cas_lstm_plugins.ops.backends.processors", lambda device: processors)
    return launches
