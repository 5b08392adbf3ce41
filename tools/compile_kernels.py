"""Compiles Triton kernels for sm_80 and sm_90, with the arguments that the operators give them. Needs no GPU.

    python -m tools.compile_kernels                       every kernel, at small sizes
    python -m tools.compile_kernels stacks                the spread stack, for the papers' automata
    python -m tools.compile_kernels bfloat16 [LAYER...]   the persistent scan, at the papers' sizes in this precision

Each binary gets a line of JSON, with the registers and spilt bytes of a thread as `cuobjdump` reports them.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from cas_lstm_plugins.ops import backends
from cas_lstm_plugins.ops.launching import Kernel
from cas_lstm_plugins.ops.recurrent.dispatch import gate_check
from cas_lstm_plugins.ops.recurrent.triton_backend.persistent import Case
from cas_lstm_plugins.ops.recurrent.triton_backend.persistent_plan import LayerShape
from cas_lstm_plugins.ops.stack.dispatch import SUPERPOSITION, stack_check
from cas_lstm_plugins.ops.stack.nondeterministic.triton_backend import SPREAD_STACK, SpreadCase

CPU = torch.device("cpu")
PROCESSORS = {80: 108, 90: 132}  # of an A100 and an H100
PAPER_AUTOMATA = [(2, 3), (3, 3)]  # states and symbols
# Inputs, units, gates, rounds, rank and batch size. A parameter budget's width shifts a little with the vocabulary.
PAPER_LAYERS = {
    "iwslt-first": (256, 256, 4, 0, 0, 128),
    "iwslt": (256, 256, 5, 0, 0, 128),
    "wmt-first": (1024, 1024, 4, 0, 0, 128),
    "wmt": (1024, 1024, 5, 0, 0, 128),
    "snli-first": (300, 300, 4, 0, 0, 256),
    "snli": (300, 300, 5, 0, 0, 256),
    "sst2-first": (300, 150, 4, 0, 0, 128),
    "sst2": (150, 150, 5, 0, 0, 128),
    "sst5": (300, 300, 5, 0, 0, 128),
    "ptb": (912, 912, 4, 5, 84, 64),
    "ptb-evaluation": (912, 912, 4, 5, 84, 1),
    "ptb-char": (1209, 1209, 4, 4, 24, 64),
    "wikitext2-first": (272, 1366, 4, 6, 48, 64),
    "wikitext2": (1366, 1366, 4, 6, 48, 64),
    "mwc-en-first": (597, 1223, 4, 6, 78, 64),
    "mwc-en": (1223, 1223, 4, 6, 78, 64),
    "mwc-fi": (1148, 1148, 4, 5, 100, 64),
    "enwik8": (1160, 1160, 4, 6, 79, 16),
    "enwik8-96m": (1687, 1687, 4, 5, 61, 16),
    "reverse-copy": (179, 951, 4, 5, 44, 64),
}


class AbsentGPU:
    """Enough of a driver for Triton to do all but launch. A device's number is its capability."""

    capability = None

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def run_layer(sizes, precision):
    inputs, hidden, gates, rounds, rank, batch = sizes
    dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
    shape = LayerShape(inputs, hidden, gates, rounds, rank, capped=rounds > 0, dtype=dtype, tf32=precision == "tf32")
    case = Case(shape, sequences=batch, packed=False, fallback="triton", device=CPU)
    case.check().outcome("persistent", CPU)


def run_automaton(states, symbols):
    SpreadCase(states, symbols, steps=4, device=CPU).check().outcome("spread", CPU)


def run_every_kernel():
    stack_checks = [stack_check(shape) for shape in (SUPERPOSITION, (3, 3, 21), (1, 1, 3))]
    stack_checks += [stack_check(shape, bounded=True) for shape in (SUPERPOSITION, (3, 3, 21))]
    for check in (gate_check(torch.float32), gate_check(torch.float64), *stack_checks):
        check.outcome("triton", CPU)
    run_layer((9, 20, 5, 3, 4, 2), "bfloat16")


def workloads(what=None, *layers):
    if what is None:
        return {"small": run_every_kernel}
    if what == "stacks":
        return {str(sizes): lambda sizes=sizes: run_automaton(*sizes) for sizes in PAPER_AUTOMATA}
    return {name: lambda name=name: run_layer(PAPER_LAYERS[name], what) for name in layers or PAPER_LAYERS}


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    usage = {name: int(amount) for name, amount in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return {"registers": usage["REG"], "spilt": usage["STACK"] + usage["LOCAL"], "shared": compiled.metadata.shared}


def main():
    driver = AbsentGPU()
    binaries = {}

    def compile_only(kernel, programs, *arguments, **constants):
        compiled = kernel.function.warmup(*arguments, **(kernel.options | constants), grid=(programs,))
        binaries[compiled.hash] = (kernel.function.fn, compiled)

    triton.runtime.driver.set_active(driver)
    Kernel.__call__ = compile_only
    backends.processors = lambda device: PROCESSORS[driver.capability]
    SPREAD_STACK.approved = lambda case, compare: False  # nothing is launched, so nothing can be compared
    for name, workload in workloads(*sys.argv[1:]).items():
        for driver.capability in PROCESSORS:
            binaries.clear()
            workload()
            for function, compiled in binaries.values():
                names = {"case": name, "kernel": f"{function.__module__}.{function.__name__}"}
                print(json.dumps(names | {"gpu": f"sm_{driver.capability}"} | resources(compiled)), flush=True)


if __name__ == "__main__":
    main()
