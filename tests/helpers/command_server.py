"""Runs `casctl`, its trainers and fairseq's commands in forks of a process that has done the imports already.

Those imports are most of the time that a command takes on a few lines of text. A small client stands in for each
command. It hands over its arguments, folder, environment, standard streams and signals, and the fork ends with it.
"""

import contextlib
import gc
import importlib
import json
import os
import socket
import socketserver
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from unittest import mock

import cas_lstm_plugins
from cas_lstm_plugins.processes import die_with
from cas_lstm_plugins.training import programs

COMMANDS = {
    "casctl": ("casctl.app", "main"),
    "fairseq-train": ("fairseq_cli.train", "cli_main"),
    "fairseq-generate": ("fairseq_cli.generate", "cli_main"),
    "fairseq-interactive": ("fairseq_cli.interactive", "cli_main"),
    "fairseq-eval-lm": ("fairseq_cli.eval_lm", "cli_main"),
    "run-python": (__name__, "run_python"),
    "trainer": (programs.__name__, "trainer"),
}
STREAMS = [0, 1, 2]
CLIENT = """#!{python} -IS
import json, os, signal, socket, sys
connection = socket.socket(socket.AF_UNIX)
connection.connect({address!r})
socket.send_fds(connection, [b"."], {streams})
connection.sendall(json.dumps([sys.argv, os.getcwd(), dict(os.environ)]).encode() + b"\\n")
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, frame: connection.send(b"%d\\n" % number))
sys.exit(int(connection.recv(16) or 1))
"""


def run_python():
    """`run-python CODE` is like `python -c CODE`."""
    exec(sys.argv[1], {"__name__": "__main__"})


def run_command(name):
    """Calls a command's entry point, and returns the status that it would exit with."""
    module, function = COMMANDS[name]
    try:
        getattr(importlib.import_module(module), function)()
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
            return 1
        return stop.code or 0
    except Exception:
        traceback.print_exc()
        return 1
    return 0


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        _, descriptors, _, _ = socket.recv_fds(self.request, 1, len(STREAMS))
        sys.argv, folder, environment = json.loads(self.rfile.readline())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        for descriptor, stream in zip(descriptors, STREAMS, strict=True):
            os.dup2(descriptor, stream)
        # The old stream objects remember things about the old files, such as that they could seek.
        sys.stdin = os.fdopen(0, encoding="utf-8", closefd=False)
        sys.stdout = os.fdopen(1, "w", buffering=1, encoding="utf-8", closefd=False)
        sys.stderr = os.fdopen(2, "w", buffering=1, encoding="utf-8", closefd=False)
        os.environ[programs.PARENT] = str(os.getppid())
        threading.Thread(target=self.follow_client, daemon=True).start()
        status = run_command(Path(sys.argv[0]).name)
        sys.stdout.flush()
        sys.stderr.flush()
        self.wfile.write(str(status).encode())
        os._exit(0)

    def follow_client(self):
        for line in self.rfile:
            os.kill(os.getpid(), int(line))
        os._exit(1)


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


def forked_trainers(folder):
    """A patch under which `casctl` starts its trainers through the clients in `folder`."""
    command = programs.command
    return mock.patch.object(
        programs, "command", lambda name: [str(folder / name)] if name in COMMANDS else command(name)
    )


def warm_up():
    """Imports what a trainer would, and loads Numba. One thread, since a pool of them does not survive a fork."""
    cas_lstm_plugins.register()
    import torch
    import torch.utils.tensorboard

    from cas_lstm_plugins.nn import CASLSTM

    torch.set_num_threads(1)
    rnn = CASLSTM(2, 2, num_layers=2)
    rnn(torch.zeros(2, 1, 2))[0].sum().backward()
    torch.optim.Adam(rnn.parameters()).step()
    gc.freeze()


def serve(folder, descriptor, parent):
    die_with(parent)
    warm_up()
    server = Server(str(folder / "socket"), Handler, bind_and_activate=False)
    server.socket = socket.socket(fileno=descriptor)
    with forked_trainers(folder):
        server.serve_forever()


@contextlib.contextmanager
def serving(folder):
    """Serves the commands, and writes their clients into `folder`, which must have a short path."""
    address = str(folder / "socket")
    for name in COMMANDS:
        (folder / name).write_text(CLIENT.format(python=sys.executable, address=address, streams=STREAMS))
        (folder / name).chmod(0o755)
    # Listening begins here, so a client that comes early waits for the imports.
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, __file__, folder, str(listener.fileno()), str(os.getpid())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=environment)
    try:
        yield
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
