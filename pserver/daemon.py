"""`pserver serve`: one daemon, from start to exit."""

import itertools
import logging
import resource
import secrets
from contextlib import ExitStack, suppress

from pserver.discovery.layouts import JobLayout
from pserver.flags import Settings
from pserver.runtime.process import Process
from pserver.runtime.roles import Claimed, Fixed
from pserver.runtime.serving import GIVEN_UP, Serving
from pserver.threads import ThreadWatch

log = logging.getLogger(__name__)


def serve(settings: Settings) -> int:
    """Run until a signal, the job's end, a takeover or a thread's death. Returns the status."""
    with suppress(ValueError, OSError):  # the usual 1,024 files are too few for 1,024 trainers
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ThreadWatch() as threads, ExitStack() as cleanup:
        process = Process(settings, threads, cleanup)
        if settings.backups:
            from pserver.runtime.copies import Copies

            return Copies(process).run()
        hold = _hold_by_claim if settings.etcd else _hold_by_flags
        for has_served in itertools.chain([False], itertools.repeat(True)):
            with ExitStack() as own:
                status = hold(process, own, has_served=has_served)
            if status != GIVEN_UP or process.reason_to_stop():
                break
            process.serve_nothing()
            process.free_memory()
        return 0 if status == GIVEN_UP else status


def _hold_by_flags(process: Process, cleanup: ExitStack, *, has_served: bool) -> int:
    settings, index = process.settings, process.settings.index or 0
    layout = JobLayout(settings.shards or 1)
    if layouts := process.open_layouts(layout):
        if index >= len(layouts.read().places):
            process.server.start()
            process.announce("a spare")
            process.wait(lambda: index < len(layouts.read().places))
        if process.reason_to_stop():
            return _stop(process)
        layout = layouts.latest or layout
    shard = process.new_shard(index, secrets.token_hex(8), layout)
    if not shard.joins:
        shard.peers.learn([address for address, _ in layout.peers])
    serving = Serving(process, shard, layout, cleanup)
    serving.restore(was_spare=has_served)
    return serving.run(Fixed(shard, settings.credentials))


def _hold_by_claim(process: Process, cleanup: ExitStack, *, has_served: bool) -> int:
    from pserver.discovery.registration import Registration

    process.server.start()
    registration = Registration(process.settings, process.server.address, process.recorded_revision)
    cleanup.callback(registration.release)
    if process.metrics:
        process.metrics.etcd = registration
    process.wait(lambda: registration.won or registration.was_spare or registration.failure)
    if registration.was_spare:
        process.announce("a spare")
        process.wait(lambda: registration.won)
    if registration.failure:
        raise registration.failure
    if not (won := registration.won) or process.reason_to_stop():
        return _stop(process)
    shard = process.new_shard(*won)
    serving = Serving(process, shard, won.layout, cleanup)
    serving.restore(was_spare=has_served or registration.was_spare)
    return serving.run(Claimed(shard, process.settings.credentials, registration))


def _stop(process: Process) -> int:
    log.info("stopping %s", process.reason_to_stop())
    return 0
