"""What the further processes of --processes run."""

import sys
from contextlib import suppress

from snugfit.distributed.startup import work

if __name__ == "__main__":
    # So that these seconds pass in all the processes at once, before the leader needs any.
    import snugfit.training.pipeline  # noqa: F401

    with suppress(KeyboardInterrupt):
        work(sys.argv[1], *map(int, sys.argv[2:]))
