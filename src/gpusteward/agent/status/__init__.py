"""Builds the status of the node's GPUNode. No I/O."""
