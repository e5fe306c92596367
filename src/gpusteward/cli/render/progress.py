"""Shows the progress of a command that waits."""

from collections.abc import Mapping
from typing import Self

from rich.live import Live

from gpusteward.cli import output
from gpusteward.cli.output import CAUTION, STATE_STYLES, Format, text


class ProgressDisplay:
    """A table that is redrawn in place on a terminal. Elsewhere, a line for each change."""

    def __init__(self, format: Format, heading: str = "NODE") -> None:
        self._headings = (heading, "STATE", "MESSAGE")
        # A result for programs has standard output to itself.
        self._console = output.console(stderr=format is not Format.table)
        in_place = self._console.is_terminal and not self._console.is_dumb_terminal
        self._live = Live(console=self._console, auto_refresh=False) if in_place else None
        self._shown: Mapping[str, tuple[str, str]] = {}

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, rows: Mapping[str, tuple[str, str]]) -> None:
        """Show the state and the message of each node, or GPU, by its name."""
        if rows == self._shown:
            return
        if self._live:
            # Only a screenful is drawn until the end, so finished nodes go last.
            ordered = sorted(rows.items(), key=lambda row: row[1][0] == "success")
            cells = (
                (name, text(state, STATE_STYLES.get(state, CAUTION)), message)
                for name, (state, message) in ordered
            )
            self._live.update(output.table(self._headings, cells), refresh=True)
        else:
            for name, (state, message) in rows.items():
                if self._shown.get(name) != (state, message):
                    self._console.print(text(f"{name}: {state}: {message}"))
        self._shown = dict(rows)

    def clear(self) -> None:
        """Remove the table from a terminal."""
        if self._live:
            self._live.update("", refresh=True)
