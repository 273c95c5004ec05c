"""Forward passes through sharded layers, where each process has other rows and so makes other passes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from snugfit.distributed.process_group import ProcessGroup


@contextmanager
def taking_turns(layers: Sequence[Any], process_group: ProcessGroup) -> Iterator[None]:
    """An all-gather needs every process. So before each layer all say which they need, and the earliest is gathered.

    A process that needs a later one, or has finished, only gives its shard.
    """

    def wait_for(wanted: int, *_: object) -> None:
        while (turn := min(process_group.gather(wanted))) != wanted:
            layers[turn].unshard()
            layers[turn].reshard()

    with ExitStack() as hooks:
        for number, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(wait_for, number), prepend=True))
        try:
            yield
        finally:
            for layer in layers:  # A pass that has failed leaves one gathered.
                layer.reshard()
            wait_for(len(layers))
            # The next backward pass would end by prefetching the last layer that ran here. That differs between the
            # processes, and there is none in one that had no rows, so they would wait for each other forever.
            layers[0]._get_fsdp_state()._comm_ctx.post_forward_order.clear()
