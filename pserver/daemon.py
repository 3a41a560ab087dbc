"""`pserver serve`: one daemon, from start to exit."""

import logging
import resource
import secrets
from contextlib import ExitStack, suppress

from pserver.flags import Settings
from pserver.runtime.process import Process
from pserver.runtime.roles import Claimed, Fixed
from pserver.runtime.serving import Serving
from pserver.threads import ThreadWatch
from pserver_proto.model.placement import Place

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
        return (_serve_by_claim if settings.etcd else _serve_by_flags)(process, cleanup)


def _serve_by_flags(process: Process, cleanup: ExitStack) -> int:
    settings = process.settings
    shard = process.new_shard(
        Place(settings.index or 0, settings.shards or 1), secrets.token_hex(8)
    )
    serving = Serving(process, shard, cleanup)
    serving.restore(was_spare=False)
    return serving.run(Fixed(shard, settings.credentials))


def _serve_by_claim(process: Process, cleanup: ExitStack) -> int:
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
    if not registration.won or process.reason_to_stop():
        log.info("stopping %s", process.reason_to_stop())
        return 0
    shard = process.new_shard(*registration.won)
    serving = Serving(process, shard, cleanup)
    serving.restore(was_spare=registration.was_spare)
    return serving.run(Claimed(shard, process.settings.credentials, registration))
