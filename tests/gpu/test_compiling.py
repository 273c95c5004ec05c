import json
import os
import subprocess
import sys

import pytest

# The most shared memory that a block may have, in KiB. Consumer cards of capability 8.6 and 8.9 have 99.
SHARED = {75: 64, 80: 99, 90: 227}


@pytest.mark.one_card(7, 5)
@pytest.mark.parametrize("capability", SHARED)
def test_the_kernels_compile_and_fit_in_shared_memory(card, capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.pretend_gpu.compiling", str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    modules = {kernel["name"].split(".")[2] for kernel in kernels}
    assert modules == {
        "norm",
        "activation",
        "rotary",
        "loss",
        "softmax",
        "decoding",
        *["attention"] * (capability >= 80),
    }
    assert max(kernel["shared"] for kernel in kernels) <= 1024 * SHARED[capability]
