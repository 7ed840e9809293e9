"""Devices, which hold arrays and run programs: the CPU, and GPUs through XLA."""

import functools

from rl_toolkit.devices.base import Device
from rl_toolkit.devices.cpu import CPU
from rl_toolkit.errors import DeviceError, install_hint, short_repr

__all__ = ["CPU", "Device", "find_device"]


def find_device(name: str | Device) -> Device:
    """Return the one device object that is called "cpu", "xla:cpu", "cuda" or "cuda:N"."""
    if isinstance(name, Device):
        return name
    if name == "cpu":
        return CPU
    if name in ("xla:cpu", "cuda", "cuda:0"):
        return _xla("cuda" if name == "cuda:0" else name)
    if isinstance(name, str) and name.startswith("cuda:") and name[5:].isdecimal():
        return _xla(name)
    raise DeviceError(
        f"{short_repr(name)} is not a device. Use 'cpu', 'cuda', 'cuda:N' or 'xla:cpu'."
    )


@functools.cache
def _xla(name: str) -> Device:
    try:
        from rl_toolkit.devices.xla import XLADevice
    except ImportError as error:
        extra = "xla" if name == "xla:cpu" else "cuda"
        raise DeviceError(f"Device '{name}' needs JAX ({error}). {install_hint(extra)}") from error
    return XLADevice(name)
