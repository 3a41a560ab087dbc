"""The RPCs of resize.proto."""

from pserver.resizing.participant import Participant
from pserver.resizing.resizer import Resizer
from pserver.rpc.handlers import Context
from pserver_proto import resize_pb2 as pb


class ResizeService:
    def __init__(self, resizer: Resizer, participant: Participant) -> None:
        self._resizer, self._participant = resizer, participant

    def Resize(self, request: pb.ResizeRequest, context: Context) -> pb.ResizeResponse:
        return self._resizer.resize(request, context.is_active)

    def GetLayout(self, request: pb.LayoutRequest, _: Context) -> pb.Layout:
        return self._resizer.layout(request.newer_than)

    def Move(self, request: pb.MoveRequest, _: Context) -> pb.MoveResponse:
        return self._participant.answer(request)
