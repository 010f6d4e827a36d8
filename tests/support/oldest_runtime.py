"""Runs emitted files in the oldest supported ONNX Runtime, which `make test` installs beside the environment's own.

That release has no bindings for this Python, so its library is called through the C API.
"""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.engine import decibels

from calibrant.targets.oldest_runtime import OLDEST, oldest_runtime

FOLDER = Path(sys.prefix, "oldest-runtime")
# Places in the table of functions `OrtApi`, to which releases only append.
ERROR_MESSAGE, CREATE_ENV, CREATE_SESSION, RUN, WRAP_TENSOR, CPU_MEMORY, RELEASE_SESSION = 2, 3, 7, 9, 49, 69, 95
LOG_ERRORS = 3


class _ApiBase(ctypes.Structure):
    _fields_ = (
        ("table", ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), ctypes.c_uint32)),
        ("version", ctypes.CFUNCTYPE(c_char_p)),
    )


class _Runtime:
    def __init__(self):
        library = ctypes.CDLL(next(FOLDER.glob("onnxruntime/capi/libonnxruntime.*")))
        library.OrtGetApiBase.restype = ctypes.POINTER(_ApiBase)
        base = library.OrtGetApiBase().contents
        self.version, self._table = base.version().decode(), base.table(1)
        self._env, self._memory = self._create(CREATE_ENV, LOG_ERRORS, b"oldest"), self._create(CPU_MEMORY, 0, 0)

    def _call(self, place, *arguments):
        status = ctypes.CFUNCTYPE(c_void_p)(self._table[place])(*arguments)
        assert not status, ctypes.CFUNCTYPE(c_char_p, c_void_p)(self._table[ERROR_MESSAGE])(status).decode()

    def _create(self, place, *arguments):
        self._call(place, *arguments, byref(made := c_void_p()))
        return made

    def _ports(self, arrays):
        """Names, tensors that share the arrays' memory, and their count."""
        tensors = [
            self._create(
                WRAP_TENSOR,
                self._memory,
                c_void_p(array.ctypes.data),
                c_size_t(array.nbytes),
                (c_int64 * array.ndim)(*array.shape),
                c_size_t(array.ndim),
                onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            )
            for array in arrays.values()
        ]
        count = len(arrays)
        return (c_char_p * count)(*map(str.encode, arrays)), (c_void_p * count)(*tensors), c_size_t(count)

    def fill(self, outputs, file, feeds):
        session = self._create(CREATE_SESSION, self._env, os.fsencode(file), None)
        feeds = {name: np.asarray(array, order="C") for name, array in feeds.items()}
        names, tensors, count = self._ports(outputs)
        self._call(RUN, session, None, *self._ports(feeds), names, count, tensors)
        ctypes.CFUNCTYPE(None)(self._table[RELEASE_SESSION])(session)


_runtime = cache(_Runtime)


def assert_runs_in_oldest(emitted, feeds=None):
    """Calibrant says that the file loads there, it does, and it gives what today's runtime gives."""
    if not FOLDER.exists():
        pytest.skip(f"needs `make {FOLDER}`")
    assert oldest_runtime(emitted.model) == OLDEST
    assert _runtime().version.startswith(f"{OLDEST}.")
    feeds = feeds or emitted.engine.data
    expected = emitted.run(feeds)
    outputs = {
        port.name: np.zeros_like(array) for port, array in zip(emitted.model.graph.outputs, expected, strict=True)
    }
    _runtime().fill(outputs, emitted.file, feeds)
    assert min(map(decibels, outputs.values(), expected, strict=True)) > 35
