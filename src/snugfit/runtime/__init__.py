"""The machine: devices, precision, memory and signals."""
