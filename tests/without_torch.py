"""Python in a process where importing torch or transformers fails."""

import json
import subprocess
import sys

_BLOCK = "import json, sys; sys.modules.update(torch=None, transformers=None); import snugfit\n"


def run(code, *arguments):
    """The code's `result`. It finds the arguments in `given`."""
    script = f"{_BLOCK}given = json.load(sys.stdin)\n{code}\nprint(json.dumps(result))"
    given = json.dumps(arguments, default=str)
    done = subprocess.run([sys.executable, "-c", script], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def commands(*lines):
    """Each one's exit code and standard error."""
    code = """
import contextlib, io, snugfit.cli
result = []
for line in given:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        result.append([snugfit.cli.main(line), said.getvalue()])
"""
    return run(code, *([str(word) for word in line] for line in lines))


def predict(model, inputs, **options):
    return run("result = snugfit.load(given[0]).predict(given[1], **given[2])", model, inputs, options)
