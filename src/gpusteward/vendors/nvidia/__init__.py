"""NVIDIA GPUs. `manifest` is what shared code knows of them, and `driver` is the hardware code."""
