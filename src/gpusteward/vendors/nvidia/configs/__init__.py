"""The config formats of NVIDIA's MIG manager, vGPU device manager and device plugin."""
