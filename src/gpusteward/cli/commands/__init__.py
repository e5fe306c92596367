"""A module for each command: its flags, and the order of its work.

The docstring of a command's function is its published help.
"""
