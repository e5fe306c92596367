"""Reads and checks the YAML and JSON that users write. No vendor's format is in here."""
