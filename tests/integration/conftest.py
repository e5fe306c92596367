"""Tests that need no cluster, but are slow: they download tools, run real programs, or fuzz."""

from tests.unit.conftest import log_levels

__all__ = ["log_levels"]
