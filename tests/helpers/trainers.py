"""fairseq-train in processes forked from one that has done the imports, which saves each most of its start."""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
import uuid
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["fairseq_cli.train", "cas_lstm_plugins", "numba", "torch._dynamo", "torch.utils.tensorboard"]
)


def _rank(words, log, setup):
    import torch
    from fairseq_cli.train import cli_main

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = ["fairseq-train", *words]
    if setup:
        setup()
    cli_main()


def train(plan, setup=None):
    """Runs a plan's ranks to the end, each after `setup()`. Returns what they have logged in its folder so far."""
    run, ranks = plan.config.out, plan.layout.ranks
    run.mkdir(exist_ok=True)
    meeting = ["--distributed-no-spawn", "--distributed-init-method", (run / uuid.uuid4().hex).as_uri()]
    each = (
        [[*plan.words, *meeting, "--distributed-rank", str(rank)] for rank in range(ranks)]
        if ranks > 1
        else [plan.words]
    )
    # The server must import the package that this process has, whatever the working folder, and not an installed one.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, sys.path))):
        multiprocessing.forkserver.ensure_running()
    processes = [_CONTEXT.Process(target=_rank, args=(words, run / "log", setup)) for words in each]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(200)
            assert process.exitcode == 0, (run / "log").read_text()[-3000:]
    finally:
        for process in processes:
            process.kill()
    return (run / "log").read_text()
