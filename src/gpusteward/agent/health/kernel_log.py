"""Reads GPU errors from the kernel's log. That needs no driver, and holds no GPU open."""

from collections.abc import Collection

from gpusteward.host.base import Host
from gpusteward.vendors.abilities import HealthEvent
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.reasons import BAD_PAGE_LIMIT


class KernelLogReader:
    """Follows /dev/kmsg, and has each vendor parse the new lines."""

    def __init__(self, host: Host, vendors: Collection[Driver]) -> None:
        self.warning = ""
        self._host = host
        self._vendors = vendors
        self._boot_id = ""
        self._last_line = -1  # the number of the last line that was read in that boot
        # The errors that `look_ahead` has read, with the numbers of their lines.
        self._buffered: list[tuple[int, HealthEvent]] = []

    def look_ahead(self) -> bool:
        """Say whether an error has been logged meanwhile. The next `read` returns it."""
        try:
            errors = self._fetch(self._boot_id, self._last_line) if self._boot_id else []
        except OSError:
            return False
        self._buffered += errors
        return bool(errors)

    def read(self, boot_id: str, cursor: int | None) -> tuple[list[HealthEvent], int | None]:
        """Return the errors after the line `cursor`, and the new cursor. It blocks.

        With no cursor, the errors so far are skipped: they may have been dealt with long ago.
        Worn-out memory is the exception, since nothing repairs that and only the log reports it.
        The cursor moves only with an error, so that other messages cause no writes.
        """
        if self._boot_id == boot_id:
            after = self._last_line
        else:
            after, self._buffered = -1 if cursor is None else cursor, []
        try:
            numbered, self._buffered = self._buffered + self._fetch(boot_id, after), []
        except OSError as error:
            self.warning = f"GPU errors are not seen: /dev/kmsg cannot be read: {error.strerror}"
            return [], cursor
        self.warning = ""
        errors = [event for _, event in numbered]
        if cursor is None:
            return [event for event in errors if event.reason == BAD_PAGE_LIMIT], self._last_line
        return errors, numbered[-1][0] if numbered else cursor

    def _fetch(self, boot_id: str, after: int) -> list[tuple[int, HealthEvent]]:
        lines = self._host.kernel_log(after)
        self._boot_id, self._last_line = boot_id, lines[-1][0] if lines else after
        return [
            (number, event)
            for number, line in lines
            for vendor in self._vendors
            if (event := vendor.parse_log_line(line))
        ]
