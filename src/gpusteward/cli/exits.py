"""How the program ends when a command does not end it. Light enough to load before all else."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator

from gpusteward.text import printable

_DEBUG = "GPUSTEWARD_DEBUG"
_BAD_INPUT, _BUG, _INTERRUPTED, _CLOSED_PIPE = 2, 70, 130, 141


@contextlib.contextmanager
def without_traceback() -> Iterator[None]:
    """Let no traceback out, unless it is asked for."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may lack a name's letters
    try:
        try:
            yield
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        sys.exit(closed_pipe())
    except Exception as error:
        if os.environ.get(_DEBUG):
            raise
        print(f"error: {_worded(error)}", file=sys.stderr)
        _discard_output()
        sys.exit(_BAD_INPUT if isinstance(error, OSError) else _BUG)


def closed_pipe() -> int:
    """The reader has seen enough, as `head` has. Return the code that a shell gives for that."""
    _discard_output()
    return _CLOSED_PIPE


def _discard_output() -> None:
    """Python flushes once more as it exits, and would report the same failure."""
    with contextlib.suppress(OSError, AttributeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _worded(error: BaseException) -> str:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    words = printable(str(error)[:500])
    if isinstance(error, OSError):
        return f"{words}; {_DEBUG}=1 shows where it happened"
    return (
        f"unexpected {type(error).__name__}: {words}; "
        f"please report this bug, with the trace that {_DEBUG}=1 prints"
    )
