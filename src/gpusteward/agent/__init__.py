"""The program on each GPU node. Start with `loop` and `reconcile`."""
