"""Tries each edit, and each remedy, on one node before it spreads. No I/O."""
