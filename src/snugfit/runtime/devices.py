"""From a device's name, or from none, to the device."""

import os

from snugfit.errors import SettingsError
from snugfit.runtime.device import Device


def device_named(name: str) -> Device:
    """It need not be present."""
    from snugfit.runtime.xla import Xla

    return Xla(name) if name == "xla" else Device(name)


def choose_device(name: str | None, local_rank: int = 0, local_size: int = 1) -> Device:
    """Of several processes on a machine, each takes the accelerator of its own `local_rank`."""
    kinds = ["xla"] * (os.environ.get("PJRT_DEVICE") == "TPU") + ["cuda", "xpu", "mps", "cpu"]
    device = device_named(name or next(kind for kind in kinds if device_named(kind).present))
    if not device.present:
        raise SettingsError(
            f"There is no {name} device, or this build of torch cannot use it. "
            "Leave --device out, or install a torch build for that device."
        )
    return device.for_local_rank(local_rank, local_size) if local_size > 1 and not device.is_cpu else device
