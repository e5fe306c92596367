"""The exit codes, and how an uncaught exception becomes one. Light enough to load first."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator

from gpusteward.text import printable

EXIT_FAILURE = 1  # the command has worked, and its result is bad: a GPU fails, a plan is refused
EXIT_BAD_INPUT = 2
EXIT_BUG = 70
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141  # as a shell reports it, when a reader such as `head` has seen enough

_DEBUG_VARIABLE = "GPUSTEWARD_DEBUG"


@contextlib.contextmanager
def without_traceback() -> Iterator[None]:
    """Turn an exception into one line and an exit code, unless GPUSTEWARD_DEBUG is set."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may lack a name's letters
    try:
        try:
            yield
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        discard_output()
        sys.exit(EXIT_CLOSED_PIPE)
    except Exception as error:
        if os.environ.get(_DEBUG_VARIABLE):
            raise
        print(f"error: {_describe(error)}", file=sys.stderr)
        discard_output()
        sys.exit(EXIT_BAD_INPUT if isinstance(error, OSError) else EXIT_BUG)


def discard_output() -> None:
    """Send standard output to /dev/null.

    Python flushes once more as it exits, and would report a failed write again.
    """
    with contextlib.suppress(OSError, AttributeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _describe(error: BaseException) -> str:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    message = printable(str(error)[:500])
    if isinstance(error, OSError):
        return f"{message}; {_DEBUG_VARIABLE}=1 shows where it happened"
    return (
        f"unexpected {type(error).__name__}: {message}; "
        f"please report this bug, with the trace that {_DEBUG_VARIABLE}=1 prints"
    )
