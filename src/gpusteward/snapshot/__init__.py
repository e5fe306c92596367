"""Saves a host's GPU state in a file, and replays that file as a `Host`."""
