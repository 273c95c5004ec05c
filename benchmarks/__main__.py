import sys

from benchmarks.command.cli import main

sys.exit(main(sys.argv[1:]))
