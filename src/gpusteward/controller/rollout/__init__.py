"""Staged rollouts: each edit, and each repair, is tried on one node before it spreads. No I/O.

`coordinator` is the entry point.
"""
