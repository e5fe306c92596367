"""Sets up logging for the long-running processes, as text or as JSON."""

import contextlib
import json
import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType, TracebackType

from gpusteward.text import printable

log = logging.getLogger(__name__)

# What every record has. Anything else came from `extra`, and is a field.
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}

_context_fields: ContextVar[Mapping[str, str]] = ContextVar(
    "log_fields", default=MappingProxyType({})
)


@contextlib.contextmanager
def with_fields(**fields: str) -> Iterator[None]:
    """Add these fields to each line that this task, or one that it starts, logs meanwhile."""
    token = _context_fields.set({**_context_fields.get(), **fields})
    try:
        yield
    finally:
        _context_fields.reset(token)


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object, with the fields of `with_fields` and of `extra`."""

    def __init__(self) -> None:
        super().__init__()
        self._process_fields = _context_fields.get()  # other threads do not inherit it

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().rstrip(),
        }
        fields = {**self._process_fields, **_context_fields.get()}
        fields |= {
            key: value for key, value in vars(record).items() if key not in _STANDARD_ATTRIBUTES
        }
        if record.exc_info and (error := record.exc_info[1]):
            fields |= {
                "error": _root_cause(error),
                "traceback": self.formatException(record.exc_info),
            }
        line |= {key: value for key, value in fields.items() if key not in line and value != ""}
        return json.dumps(line, default=str)


class TextFormatter(logging.Formatter):
    """Formats a message as one line without control characters.

    A message may quote a ConfigMap, which must not forge a line or steer a terminal.
    """

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _root_cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):  # a task group's own message says nothing
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def configure(level: str, format: str) -> None:
    """Send the logs to standard error, along with warnings and uncaught exceptions."""
    handler = logging.StreamHandler()
    text = TextFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(JsonFormatter() if format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("gpusteward").setLevel(level.upper())
    # Python prints these by itself, and a log collector would make a record of each line.
    logging.captureWarnings(True)
    sys.excepthook = _log_crash
    threading.excepthook = _log_thread_crash
    sys.unraisablehook = _log_unraisable


def _log_crash(_: type[BaseException], error: BaseException, __: TracebackType | None) -> None:
    log.critical("the process has crashed", exc_info=error)


def _log_thread_crash(crash: threading.ExceptHookArgs) -> None:
    log.error("a thread has crashed", exc_info=crash.exc_value)


def _log_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    log.warning("an exception could not be raised", exc_info=failure.exc_value)
