"""Triton kernels on the pretend GPU, run by Triton's interpreter. It must be chosen before Triton is imported."""

import os
from dataclasses import replace

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.pretend_gpu.dispatch import tensors_in
from tests.pretend_gpu.memory import on_host, shim
from tests.pretend_gpu.state import card


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    run, builder = interpreter.InterpretedFunction.run, interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def launch(kernel, *args, **kwargs):
        tensors = tensors_in([*args, *kwargs.values()])
        device = torch.device("cuda", shim.get_current())
        if any(tensor.device != device for tensor in tensors):
            raise ValueError(f"a pointer cannot be accessed from Triton on {device}")
        args, kwargs = [*map(on_host, args)], {name: on_host(value) for name, value in kwargs.items()}

        def work():
            if card.runs_kernels:
                with _disable_current_modes(), np.errstate(all="ignore"):
                    run(kernel, *args, **kwargs)

        if card.capture:
            card.capture.record(work, tensors, None, device)
        else:
            card.launches[f"triton {kernel.fn.__module__.rpartition('.')[2]}"] += 1
            work()

    def rounded(self, source, kind):
        """The interpreter holds bf16 as integers. It would cut numbers off, slowly, where a GPU rounds them."""
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            bits = np.ascontiguousarray(source.data).view(np.uint32)
            nearest = np.where(np.isnan(source.data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
            return interpreter.TensorHandle(nearest.astype(np.uint16), tl.bfloat16)
        if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return cast(self, source, kind)

    def product(self, left, right, *rest):
        return dot(self, rounded(self, left, tl.float32), rounded(self, right, tl.float32), *rest)

    interpreter.InterpretedFunction.run, builder.cast_impl, builder.create_dot = launch, rounded, product
    _spare_idle_work(interpreter)


def _spare_idle_work(interpreter):
    """It tests integers for overflow and discards the answer, and patches Triton's language again for every call."""
    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()
    builder.options = replace(builder.options, sanitize_overflow=False)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
