"""Soak tests: `runner` plays a seeded schedule, `chaos` or `reboots`, and checks invariants.

What a GPU's state is, and what was done to it, is read from the simulator and never from the agent.
"""
