from tests.unit.cli.conftest import on_host

__all__ = ["on_host"]
