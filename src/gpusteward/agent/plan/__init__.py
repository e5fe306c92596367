"""Decides what each GPU is to become, and the steps that lead there. No I/O."""
