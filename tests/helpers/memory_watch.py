"""Watches the loads and stores of Triton's interpreter for what would go wrong only on a GPU.

The interpreter runs one statement at a time, so it has no races. On a GPU any thread may own any element of a tile, and
programs run in any order. So between two barriers a place that is written may be touched by nothing else, except by the
load that the store adds to, and a place that one program writes is no other program's business.
"""

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from cas_lstm_plugins.ops.launching import Kernel
from tests.helpers.program_processes import tensors_in


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


class MemoryWatch:
    def __init__(self, monkeypatch):
        self.kernels = set()
        for owner, name, hook in [
            (InterpreterBuilder, "create_masked_load", self._load),
            (InterpreterBuilder, "create_masked_store", self._store),
            (InterpreterBuilder, "create_barrier", self._barrier),
            (InterpreterBuilder, "set_grid_idx", self._program),
            (Kernel, "__call__", self._launch),
        ]:
            monkeypatch.setattr(owner, name, self._around(getattr(owner, name), hook))

    @staticmethod
    def _around(original, hook):
        return lambda owner, *arguments, **options: original(owner, *hook(owner, *arguments), **options)

    def _launch(self, kernel, *arguments):
        self.kernels.add(kernel)
        self._extents = np.array([_extent(tensor) for tensor in tensors_in(arguments)], np.uint64)
        self._program_reads = set()
        self._program_writes = set()
        self._other_reads = set()
        self._other_writes = set()
        return arguments

    def _program(self, builder, *index):
        self._other_reads |= self._program_reads
        self._other_writes |= self._program_writes
        self._program_reads = set()
        self._program_writes = set()
        self._barrier(builder)
        return index

    def _barrier(self, builder):
        self._reads = set()
        self._latest_read = set()
        self._writes = set()
        return ()

    def _places(self, pointers, mask):
        places = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        inside = (self._extents[:, :1] <= places) & (places <= self._extents[:, 1:])
        assert inside.any(0).all(), "outside every argument"
        return places.tolist()

    def _load(self, builder, pointers, mask, other, *rest):
        places = set(self._places(pointers, mask))
        assert places.isdisjoint(self._writes), "read after a write, with no barrier"
        assert places.isdisjoint(self._other_writes), "shared between programs"
        self._reads |= self._latest_read
        self._latest_read = places
        self._program_reads |= places
        kind = pointers.get_element_ty()
        if other is None and kind.is_floating():  # a GPU leaves what is masked undefined
            other = TensorHandle(np.full(pointers.data.shape, np.nan, f"float{kind.primitive_bitwidth}"), kind)
        return pointers, mask, other, *rest

    def _store(self, builder, pointers, value, mask, *rest):
        listed = self._places(pointers, mask)
        places = set(listed)
        assert len(places) == len(listed) and places.isdisjoint(self._writes), "written twice, with no barrier"
        adds = places == self._latest_read
        unread = places.isdisjoint(self._reads) and (adds or places.isdisjoint(self._latest_read))
        assert unread, "written after a read, with no barrier"
        assert places.isdisjoint(self._other_reads) and places.isdisjoint(self._other_writes), "shared between programs"
        self._writes |= places
        self._program_writes |= places
        return pointers, value, mask, *rest
