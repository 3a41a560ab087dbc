"""A job's layout in etcd: ps_desired and, from its first resize on, ps_layout."""

import logging

from pserver.discovery.layouts import JobLayout, Layouts
from pserver.flags import Settings
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.etcd.client import Access
from pserver_proto.etcd.directory import Directory, View

log = logging.getLogger(__name__)


def open_directory(settings: Settings) -> Directory:
    assert settings.etcd
    access = Access(settings.etcd_tls, settings.etcd_user, settings.etcd_password)
    return Directory(settings.etcd, access)


class KnownLayout:
    """It changes only with ps_layout, and is put back if etcd loses it. `flag` is --shards."""

    def __init__(self, directory: Directory, flag: int | None) -> None:
        self.value: JobLayout | None = None
        self._directory, self._flag = directory, flag
        self._has_asked = False

    def agree(self, view: View) -> JobLayout | None:
        known, entry = self.value, view.entries.get("ps_layout")
        stored = entry and JobLayout.from_json(entry.value, entry.revision, "ps_layout in etcd")
        if known and known.number > (stored.number if stored else 0):
            self.value = known.aborted()._replace(version=entry.revision if entry else 0)
            write(self._directory, self.value)
            return self.value
        wanted = known.shards if known else stored.shards if stored else self._flag
        if wanted and "ps_desired" not in view.entries:
            self._directory.set_shards(view, wanted)
        layout = stored or JobLayout(0)
        if known and known.number == layout.number:
            self.value = layout._replace(shards=known.shards)
        elif view.shards:
            self._check_flag(view.shards, layout)
            self.value = layout._replace(shards=view.shards)
        elif not (wanted or self._has_asked):
            self._has_asked = True
            log.warning("waiting for ps_desired in etcd; --shards would set it")
        return self.value

    def _check_flag(self, shards: int, layout: JobLayout) -> None:
        if self._flag not in (None, shards) and not layout.number:
            raise InvalidArgumentError(
                f"--shards is {self._flag}, but ps_desired of {self._directory.url} is {shards}"
            )


def write(directory: Directory, layout: JobLayout) -> None:
    directory.swap_layout(layout.version, layout.to_json(), layout.shards)


class EtcdLayouts(Layouts):
    """`start` is the layout in which the daemon has found its place."""

    def __init__(self, settings: Settings, start: JobLayout) -> None:
        super().__init__()
        self._directory = open_directory(settings)
        self._known = KnownLayout(self._directory, settings.shards)
        self.latest = self._known.value = start

    def _fetch(self) -> JobLayout | None:
        return self._known.agree(self._directory.read())

    def _write(self, layout: JobLayout) -> None:
        write(self._directory, layout)
