"""The RPCs that only daemons with backups serve."""

from collections.abc import Iterator

from pserver.backups.backup import Backup
from pserver.backups.primary import Primary
from pserver.backups.standing import Standing
from pserver.lanes.direct import LaneServer
from pserver.lanes.over_grpc import serve_stream
from pserver.rpc.handlers import Context
from pserver.rpc.service import poll_seconds
from pserver_proto import service_pb2 as pb
from pserver_proto import status_pb2


class Locator:
    def __init__(self, standing: Standing) -> None:
        self._standing = standing

    def Locate(self, request: pb.LocateRequest, _: Context) -> pb.Copies:
        return self._standing.describe(request.revision, poll_seconds(request.wait_seconds))


class PrimaryService:
    def __init__(self, primary: Primary) -> None:
        self._primary = primary

    def Follow(self, request: pb.FollowRequest, _: Context) -> pb.FollowResponse:
        return self._primary.follow(request)


class BackupService:
    def __init__(self, backup: Backup, lanes: LaneServer) -> None:
        self._backup, self._lanes = backup, lanes

    def OpenLane(self, request: pb.OpenLaneRequest, _: Context) -> pb.LaneOffer:
        return self._lanes.offer(request)

    def Exchange(self, requests: Iterator[bytes], _: Context) -> Iterator[bytes]:
        return serve_stream(self._backup, requests)

    def Status(self, request: status_pb2.StatusRequest, _: Context) -> status_pb2.ShardStatus:
        return self._backup.status()
