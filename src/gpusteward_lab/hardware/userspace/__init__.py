"""What the host's own software does to a `BootState`: systemd, and the drivers' daemons.

Callers hold the machine's lock. A refusal is an OSError.
"""
