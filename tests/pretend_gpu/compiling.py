"""Compile the kernels with Triton's own compiler, with no card: python -m tests.pretend_gpu.compiling CAPABILITY...

It prints a line of JSON for each compiled kernel.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from snugfit.kernels import Kernels, cases


def compile_for(capability, chosen):
    """Each launch compiles its kernel, and runs nothing."""
    target, compiled, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def only_compile(kernel, *args, **kwargs):
        made = run(kernel, *args, **kwargs | {"warmup": True})
        compiled[made.hash] = {"name": f"{kernel.fn.__module__}.{made.name}", "shared": made.metadata.shared}
        assert made.asm["cubin"]

    triton.JITFunction.run = only_compile
    try:
        for name, case, dtype in chosen:
            inputs = cases.Inputs(torch.device("cpu"), dtype)
            outputs = case(Kernels(frozenset([name])), inputs)
            if inputs.leaves:
                torch.autograd.grad(outputs, inputs.leaves, [torch.ones_like(output) for output in outputs])
    finally:
        triton.JITFunction.run = run
    return compiled.values()


def main():
    from tests.gpu.test_kernels import CASES

    for capability in map(int, sys.argv[1:]):
        dtype, skipped = (torch.bfloat16, ["varlen"]) if capability >= 80 else (torch.float16, ["varlen", "attention"])
        for kernel in compile_for(capability, [(name, case, dtype) for name, case in CASES if name not in skipped]):
            print(json.dumps(kernel))


if __name__ == "__main__":
    main()
