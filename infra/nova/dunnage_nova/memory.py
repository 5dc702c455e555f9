"""Remembers that the fleet has tenant fences, so that Nova does not ignore them while Dunnage is away.

It is noted twice, and either note is enough. A file in Nova's `state_path` is there whatever Placement
allows this user. A trait in Placement is there for a scheduler in a new container or on another machine.
"""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from nova.scheduler.client import report
from oslo_config import cfg
from oslo_log import log

LOG = log.getLogger(__name__)

# No resource provider ever has this trait. Only its existence counts.
_TRAIT = "/traits/CUSTOM_DUNNAGE_FENCES"
_TRAITS_VERSION = "1.6"


class Memory:
    def __init__(self) -> None:
        # What this process last heard, and last wrote to Placement. None is nothing yet.
        self._heard: bool | None = None
        self._written: bool | None = None

    def note(self, fenced: bool) -> None:
        """It never raises. A trait that could not be written is tried again with the next answer."""
        news, self._heard = fenced != self._heard, fenced
        try:
            if fenced != _file().exists():
                _write_file(fenced)
                self._written = None
        except OSError as error:
            if news:
                LOG.warning("Only Placement will remember whether Dunnage's fleet has fences: %r", error)
        if fenced != self._written:
            try:
                _write_trait(fenced)
                self._written = fenced
            except Exception as error:  # noqa: BLE001 - the answer that Dunnage gave still holds
                LOG.warning("Placement was not told whether Dunnage's fleet has fences: %r", error)

    def has_fences(self) -> bool:
        """Another process may have heard more lately than this one, so the notes are read anew."""
        with suppress(OSError):
            if _file().exists():
                return True
        if self._heard and not self._written:
            return True
        # While Placement fails, a process that has heard nothing yet must assume that there are fences.
        assumed = self._heard is not False
        try:
            status = _placement().get(_TRAIT, version=_TRAITS_VERSION).status_code
        except Exception as error:  # noqa: BLE001 - whatever went wrong, the fences must hold
            LOG.warning("Placement cannot say whether Dunnage's fleet has fences: %r", error)
            return assumed
        # A user who may not read traits has never written this one.
        return {204: True, 404: False, 403: bool(self._heard)}.get(status, assumed)


def _file() -> Path:
    return Path(cfg.CONF.state_path, "dunnage-fences")


def _write_file(fenced: bool) -> None:
    if fenced:
        _file().touch()
    else:
        _file().unlink(missing_ok=True)


def _write_trait(fenced: bool) -> None:
    if fenced:
        response = _placement().put(_TRAIT, None, version=_TRAITS_VERSION)
    else:
        response = _placement().delete(_TRAIT, version=_TRAITS_VERSION)
    if fenced or response.status_code != 404:
        response.raise_for_status()


@lru_cache(maxsize=1)
def _placement() -> report.SchedulerReportClient:
    return report.SchedulerReportClient()
