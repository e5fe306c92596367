"""What Linux 6.12 and the vendors' kernel modules do to a `BootState`.

A refusal is an OSError. Callers hold the machine's lock, which only `wait_while` releases.
"""
