"""Reads the files of `convert`, and runs the vendors' converters on them."""
