"""Run a module on the pretend GPU: python -m tests.pretend_gpu MODULE [ARGUMENT...]"""

import runpy
import sys

from tests import pretend_gpu

pretend_gpu.install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
