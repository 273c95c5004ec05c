"""The fastest way through a model for images or audio that a run may take."""

from snugfit.models.source import Head, Model
from snugfit.planning.memory import ModelMemory
from snugfit.speedups.families import family_of
from snugfit.speedups.families.media import MediaFamily
from snugfit.speedups.media import IN_PLACE, MediaNetwork, keep_states_contiguous
from snugfit.speedups.tuning import choose_packed_media


def network_for(model: Model, head: Head, memory: ModelMemory, *, training: bool) -> MediaNetwork:
    family = family_of(model, head) if memory.family else None
    packed = (
        choose_packed_media(model, family, memory.target, training=training)
        if isinstance(family, MediaFamily)
        else None
    )
    if (in_place := memory.allows(IN_PLACE)) and not packed:
        keep_states_contiguous(model)
    return MediaNetwork(
        model,
        memory.device.torch,
        pads=memory.speedups,
        packed=packed,
        in_place=in_place,
        channels_last=memory.convolves,
    )
