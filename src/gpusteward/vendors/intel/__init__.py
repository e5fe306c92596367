"""Intel's GPUs, on the i915 and xe kernel drivers."""
