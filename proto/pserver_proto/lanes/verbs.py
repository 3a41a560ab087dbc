"""One reliable connection of RDMA verbs, through libibverbs. All failures are OSErrors."""

import ctypes
import errno
import functools
import mmap
import os
import re
import resource
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from ctypes import POINTER, byref, c_int, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple, Self

from pserver_proto.errors import InvalidArgumentError

QUEUE_DEPTH = 128

_DEVICES = Path("/sys/class/infiniband")
_IPV4_GID = "0000:0000:0000:0000:0000:ffff:"
# From verbs.h.
_LOCAL_WRITE, _REMOTE_WRITE, _RELIABLE, _ACTIVE = 1, 2, 2, 4
_INIT, _READY_TO_RECEIVE, _READY_TO_SEND = 1, 2, 3
_MASKS = {_INIT: 0x39, _READY_TO_RECEIVE: 0x129181, _READY_TO_SEND: 0x12E01}
_WRITE_WITH_NUMBER, _RECEIVED = 1, 1 << 7
_POLL_CQ, _NOTIFY_CQ, _POST_SEND, _POST_RECV = 11, 12, 25, 26  # inline, by a context's table


class Port(NamedTuple):
    """What is left out is chosen: the first active port, and a GID that routers pass on."""

    device: str = ""
    number: int = 0
    gid: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (
            match := re.fullmatch(r"([\w.-]*)(?::([0-9]{1,3})(?::([0-9]{1,3}))?)?", text.strip())
        ):
            raise InvalidArgumentError(f"{text!r} is not DEVICE[:PORT[:GID]], such as mlx5_0:1:3")
        return cls(match[1], int(match[2] or 0), None if match[3] is None else int(match[3]))

    def chosen(self) -> "Port":
        ports = [Port(p.parents[1].name, int(p.name)) for p in sorted(_DEVICES.glob("*/ports/*"))]
        active = [port for port in ports if port._read("state").startswith(str(_ACTIVE))]
        for port in active:
            if self.device in ("", port.device) and self.number in (0, port.number):
                return port._replace(gid=port._routable_gid() if self.gid is None else self.gid)
        if not ports:
            raise OSError("this machine has no RDMA device")
        wanted = f" {self.device}" + f":{self.number}" * bool(self.number) if any(self[:2]) else ""
        listed = ", ".join(f"{port.device}:{port.number}" for port in active) or "none"
        raise OSError(f"no RDMA port{wanted} is active; the active ones are {listed}")

    def _read(self, name: str) -> str:
        with suppress(OSError):  # an unused GID has no type
            return (_DEVICES / self.device / "ports" / str(self.number) / name).read_text()
        return ""

    def _routable_gid(self) -> int:
        for gid in range(256):
            is_ipv4 = self._read(f"gids/{gid}").startswith(_IPV4_GID)
            if is_ipv4 and "v2" in self._read(f"gid_attrs/types/{gid}"):
                return gid
        return 0


class Endpoint(NamedTuple):
    """What the other end needs to write into this one's memory."""

    queue_pair: int
    sequence: int
    lid: int
    mtu: int
    key: int
    address: int
    gid: bytes


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": [*fields.items()]})


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


# Each is named as in verbs.h, up to the last field that is used. `rest` leaves room for the others.
_REST = c_uint8 * 256
_Context = _structure(device=c_void_p, ops=c_void_p * 32)
_Channel = _structure(context=c_void_p, fd=c_int)
_Region = _structure(
    **_all(c_void_p, "context pd addr length"), **_all(c_uint32, "handle lkey rkey")
)
_Qp = _structure(
    **_all(c_void_p, "context own pd send_cq recv_cq srq"), **_all(c_uint32, "handle qp_num")
)
_PortAttr = _structure(
    **_all(c_uint32, "state max_mtu active_mtu gid_tbl_len flags max_msg_sz bad_pkeys bad_qkeys"),
    **_all(c_uint16, "pkey_tbl_len lid"),
    rest=_REST,
)
_CAP = _all(c_uint32, "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data")
_QpInit = _structure(
    **_all(c_void_p, "own send_cq recv_cq srq"), **_CAP, **_all(c_int, "qp_type sq_sig_all")
)
_Route = _structure(
    dgid=c_uint64 * 2, flow_label=c_uint32, **_all(c_uint8, "sgid_index hop_limit traffic_class")
)
_AhAttr = _structure(
    grh=_Route, dlid=c_uint16, **_all(c_uint8, "sl path_bits rate is_global port_num")
)
_QpAttr = _structure(
    **_all(c_uint32, "qp_state cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn"),
    **_all(c_uint32, "dest_qp_num qp_access_flags"),
    **_CAP,
    **_all(_AhAttr, "ah_attr alt_ah_attr"),
    **_all(c_uint16, "pkey_index alt_pkey_index"),
    **_all(c_uint8, "en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic"),
    **_all(c_uint8, "min_rnr_timer port_num timeout retry_cnt rnr_retry"),
    rest=_REST,
)
_Sge = _structure(addr=c_uint64, length=c_uint32, lkey=c_uint32)
_WORK = {"wr_id": c_uint64, "next": c_void_p, "sg_list": POINTER(_Sge), "num_sge": c_int}
_RecvWr = _structure(**_WORK)
_SendWr = _structure(
    **_WORK,
    **_all(c_uint32, "opcode send_flags imm_data"),
    remote_addr=c_uint64,
    rkey=c_uint32,
    rest=_REST,
)
_Wc = _structure(
    wr_id=c_uint64,
    **_all(c_uint32, "status opcode vendor_err byte_len imm_data qp_num src_qp wc_flags"),
    **_all(c_uint16, "pkey_index slid sl_and_path_bits"),
)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libibverbs.so.1", use_errno=True)
    except OSError:
        raise OSError("libibverbs is not installed; on Debian, install ibverbs-providers") from None
    for name, kind in {
        "get_device_list": POINTER(c_void_p),
        "open_device": POINTER(_Context),
        "create_comp_channel": POINTER(_Channel),
        "reg_mr": POINTER(_Region),
        "create_qp": POINTER(_Qp),
        **_all(POINTER(c_uint8), "alloc_pd create_cq"),
        **_all(ctypes.c_char_p, "get_device_name wc_status_str"),
    }.items():
        getattr(library, f"ibv_{name}").restype = kind
    return library


@functools.cache
def _open_device(name: str) -> Any:
    """It stays open, for all of the process's connections."""
    library = _library()
    devices, index = library.ibv_get_device_list(None), 0
    while devices and (device := c_void_p(devices[index])):
        if library.ibv_get_device_name(device).decode() == name:
            return _made("open the device", library.ibv_open_device(device))
        index += 1
    raise OSError(f"libibverbs has no driver for {name}; on Debian, install ibverbs-providers")


def _made(what: str, result: Any) -> Any:
    if not result:
        _check(what, ctypes.get_errno() or errno.EIO)
    return result


def _check(what: str, code: int) -> None:
    if code:
        cause = os.strerror(code if code > 0 else ctypes.get_errno())
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if code in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
            cause += f"; locked memory is limited to {limit} bytes, so raise `ulimit -l`"
        raise OSError(f"RDMA cannot {what}: {cause}")


class Connection:
    """The other end may write into `inbox`, and this end writes from `outbox`. Not thread-safe.

    `descriptor` becomes readable when there is a completion after the last `completions`.
    """

    def __init__(self, wanted: Port, size: int) -> None:
        self._port, library = wanted.chosen(), _library()
        self._library, context = library, _open_device(self._port.device)
        with ExitStack() as undo:

            def make(what: str, name: str, end: Callable[[Any], int], *arguments: Any) -> Any:
                undo.callback(end, made := _made(what, getattr(library, name)(*arguments)))
                return made

            def register(flags: int) -> tuple[memoryview, Any]:
                # The mapping is shared, or a fork would take its pages from the device.
                memory = mmap.mmap(-1, size)
                where = byref(c_uint8.from_buffer(memory)), ctypes.c_size_t(size)
                made = make(
                    "register its ring", "ibv_reg_mr", library.ibv_dereg_mr, domain, *where, flags
                )
                return memoryview(memory), made.contents

            domain = make("make a domain", "ibv_alloc_pd", library.ibv_dealloc_pd, context)
            self._channel = make(
                "make a channel",
                "ibv_create_comp_channel",
                library.ibv_destroy_comp_channel,
                context,
            )
            sizes = 2 * QUEUE_DEPTH, None, self._channel, 0
            self._queue = make(
                "make a queue", "ibv_create_cq", library.ibv_destroy_cq, context, *sizes
            )
            self.inbox, self._incoming = register(_LOCAL_WRITE | _REMOTE_WRITE)
            self.outbox, self._outgoing = register(0)
            queue = ctypes.cast(self._queue, c_void_p)
            shape = _QpInit(
                None, queue, queue, None, QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0, _RELIABLE, 1
            )
            self._pair = make(
                "make a queue pair", "ibv_create_qp", library.ibv_destroy_qp, domain, byref(shape)
            )
            self.descriptor: int = self._channel.contents.fd
            os.set_blocking(self.descriptor, False)
            self._operations, self._completed = context.contents.ops, (_Wc * 32)()
            self._enter(_INIT, port_num=self._port.number, qp_access_flags=_REMOTE_WRITE)
            for _ in range(QUEUE_DEPTH):
                self._expect()
            self._call(_NOTIFY_CQ, "ask for events", self._queue, 0)
            self.endpoint = self._describe(context)
            self.close = undo.pop_all().close

    def _describe(self, context: Any) -> Endpoint:
        (_, number, index), port, gid = self._port, _PortAttr(), (c_uint8 * 16)()
        _check("read its port", self._library.ibv_query_port(context, number, byref(port)))
        if self._library.ibv_query_gid(context, number, index, gid) or not any(gid):
            raise OSError(f"the RDMA port {self._port.device}:{number} has no GID {index}")
        ring, pair, sequence = self._incoming, self._pair.contents.qp_num, secrets.randbits(24)
        return Endpoint(pair, sequence, port.lid, port.active_mtu, ring.rkey, ring.addr, bytes(gid))

    def _enter(self, state: int, **attributes: Any) -> None:
        changed = byref(_QpAttr(qp_state=state, **attributes))
        _check("connect", self._library.ibv_modify_qp(self._pair, changed, _MASKS[state]))

    def _call(self, operation: int, what: str, *arguments: Any) -> None:
        _check(what, _function(self._operations[operation])(*arguments))

    def connect(self, peer: Endpoint) -> None:
        route = _Route((c_uint64 * 2).from_buffer_copy(peer.gid), 0, self._port.gid, 64)
        is_global = not peer.lid  # Ethernet has no LIDs
        self._enter(
            _READY_TO_RECEIVE,
            ah_attr=_AhAttr(route, peer.lid, is_global=is_global, port_num=self._port.number),
            path_mtu=min(peer.mtu, self.endpoint.mtu),
            dest_qp_num=peer.queue_pair,
            rq_psn=peer.sequence,
            max_dest_rd_atomic=1,
            min_rnr_timer=12,
        )
        # A silent peer is given up after 6 retries of 0.27 s. One that is only slow, never.
        retries = {"timeout": 16, "retry_cnt": 6, "rnr_retry": 7}
        self._enter(_READY_TO_SEND, sq_psn=self.endpoint.sequence, max_rd_atomic=1, **retries)
        self._peer = peer

    def _expect(self) -> None:
        self._call(_POST_RECV, "receive", self._pair, byref(_RecvWr()), byref(c_void_p()))

    def write(self, start: int, size: int, number: int) -> None:
        """Copy these bytes of `outbox` to the same place in the peer's `inbox`. The peer then gets
        the 32-bit `number`. At most QUEUE_DEPTH may await their completions."""
        piece = _Sge(self._outgoing.addr + start, size, self._outgoing.lkey)
        work = _SendWr(sg_list=ctypes.pointer(piece), num_sge=bool(size), opcode=_WRITE_WITH_NUMBER)
        work.imm_data, work.remote_addr, work.rkey = (
            socket.htonl(number),
            self._peer.address + start,
            self._peer.key,
        )
        self._call(_POST_SEND, "send", self._pair, byref(work), byref(c_void_p()))

    def completions(self) -> Iterator[int | None]:
        """The number of each of the peer's writes, and None for each of this end's. Take all."""
        library = self._library
        if not library.ibv_get_cq_event(self._channel, byref(c_void_p()), byref(c_void_p())):
            library.ibv_ack_cq_events(self._queue, 1)
            self._call(_NOTIFY_CQ, "ask for events", self._queue, 0)
        poll, batch = _function(self._operations[_POLL_CQ]), self._completed
        while count := poll(self._queue, len(batch), batch):
            _check("read its completions", errno.EIO * (count < 0))
            for completion in batch[:count]:
                if completion.status:
                    cause = library.ibv_wc_status_str(completion.status).decode()
                    raise ConnectionResetError(f"RDMA has failed: {cause}")
                if is_received := completion.opcode & _RECEIVED:
                    self._expect()
                yield socket.ntohl(completion.imm_data) if is_received else None


@functools.cache
def _function(address: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(c_int, use_errno=True)(address)
