"""Reads the hardware, its processes and the other plugins of the node."""
