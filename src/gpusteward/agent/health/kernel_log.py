"""Reads what the drivers write to the kernel's log. That needs no driver, and holds none open."""

from collections.abc import Collection

from gpusteward.host.base import Host
from gpusteward.vendors.abilities import HealthEvent
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.reasons import BAD_PAGE_LIMIT


class KernelLogReader:
    def __init__(self, host: Host, healers: Collection[Driver]) -> None:
        self.warning = ""
        self._host = host
        self._healers = healers
        self._read: tuple[str, int] = ("", -1)  # the boot, and the last line
        self._found: list[
            tuple[int, HealthEvent]
        ] = []  # by `look_ahead`, with their lines' numbers

    def look_ahead(self) -> bool:
        """Say whether an incident has been logged meanwhile. The next `read` returns it."""
        boot_id, after = self._read
        try:
            found = self._fetch(boot_id, after) if boot_id else []
        except OSError:
            return False
        self._found += found
        return bool(found)

    def read(self, boot_id: str, cursor: int | None) -> tuple[list[HealthEvent], int | None]:
        """Return the incidents after `cursor`, and the new one. It blocks.

        With none, what is logged already is history: it may have been dealt with long ago. Worn-out
        memory is the exception, since nothing deals with that and only the log tells of it.
        The cursor moves only with an incident, so that a talkative kernel causes no writes.
        """
        if self._read[0] == boot_id:
            after = self._read[1]
        else:
            after, self._found = -1 if cursor is None else cursor, []
        try:
            found, self._found = self._found + self._fetch(boot_id, after), []
        except OSError as error:
            self.warning = f"GPU errors are not seen: /dev/kmsg cannot be read: {error.strerror}"
            return [], cursor
        self.warning = ""
        if cursor is None:
            worn = [
                logged_error for _, logged_error in found if logged_error.reason == BAD_PAGE_LIMIT
            ]
            return worn, self._read[1]
        return [logged_error for _, logged_error in found], found[-1][0] if found else cursor

    def _fetch(self, boot_id: str, after: int) -> list[tuple[int, HealthEvent]]:
        lines = self._host.kernel_log(after)
        self._read = boot_id, lines[-1][0] if lines else after
        return [
            (number, logged_error)
            for number, line in lines
            for healer in self._healers
            if (logged_error := healer.parse_log_line(line))
        ]
