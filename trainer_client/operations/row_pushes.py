"""The tables' part of a push, checked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.lanes.payload import Call
from pserver_proto.limits import MAX_MESSAGE_BYTES
from pserver_proto.model import clipping, tensors
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import BFLOAT16, FLOAT32, INT8, DType
from pserver_proto.wire.frames import check_frame_size
from trainer_client.operations.row_frames import (
    Section,
    Specs,
    by_width,
    end_to_end,
    rows_message,
    sent_in,
)
from trainer_client.rows import Rows, require_sendable, shaped_rows

_HEADER_ROOM = 1 << 20  # in a frame, for its message and for what opens the push
_BATCH_BYTES = MAX_MESSAGE_BYTES // 4


class RowPush:
    """`tables` are in the order of their names, each with the number of its settings."""

    def __init__(
        self,
        tables: Sequence[tuple[TableSpec, int]],
        grads: Mapping[str, Any],
        compression: DType | None,
    ) -> None:
        if compression is INT8:  # a row comes too seldom for feedback of its rounding errors
            compression = BFLOAT16
        self._specs, self._compression = [spec for spec, _ in tables], compression
        self._settings = {spec.name: number for spec, number in tables}
        self.rows: dict[str, Rows] = {}
        for spec in self._specs:
            ids, values = grads[spec.name]
            self.rows[spec.name] = shaped_rows(ids, values, spec, "gradient")

    def squares(self) -> list[float]:
        """See clipping.squares. A repeated id's values are added first."""
        terms = []
        for spec, (ids, values) in zip(self._specs, self.rows.values(), strict=True):
            if spec.optimizer and spec.optimizer.averages:
                distinct, positions = np.unique(ids, return_inverse=True)
                sums = np.zeros((len(distinct), spec.dim))
                np.add.at(sums, positions, values)
                terms += clipping.squares(sums.reshape(-1), np.array([0, sums.size]))
        return terms

    def calls(self, shards: int, *, batches: bool) -> list[list[Call]]:
        """For each shard, with or without ids. With `batches`, a frame has many tables."""
        calls: list[list[Call]] = [[] for _ in range(shards)]
        dtype = FLOAT32 if self._compression is None else self._compression
        for specs in self._runs(_BATCH_BYTES if batches else -1):
            groups = tuple(by_width(specs))
            sections = [*map(self._section, groups)]
            settings = tuple([self._settings[spec.name] for group in groups for spec in group])
            code = tensors.dtype_code(dtype)
            message = rows_message(groups, pb.TableCall.GRADIENT, settings, dtype=code)
            for own, *shares in zip(calls, *(s.deal(shards) for s in sections), strict=True):
                payload = sent_in([*zip(sections, shares, strict=True)], dtype)
                _require_fit(payload.size, specs[0], len(shares[0].ids))
                own.append(Call(message, payload))
        return calls

    def _runs(self, most_bytes: int) -> Iterator[list[TableSpec]]:
        run: list[TableSpec] = []
        size = 0
        for spec, (ids, values) in zip(self._specs, self.rows.values(), strict=True):
            size += (own := ids.nbytes + values.nbytes)
            if run and size > most_bytes:
                yield run
                run, size = [], own
            run.append(spec)
        yield run

    def _section(self, specs: Specs) -> Section:
        ids, values = zip(*[self.rows[spec.name] for spec in specs], strict=True)
        section = Section.of(specs, ids, end_to_end(values))
        try:
            require_sendable(section.rows, "a gradient", self._compression)
        except InvalidArgumentError:  # search again by table, to name the right one
            for spec, own in zip(specs, values, strict=True):
                require_sendable(own, f"the gradient of table {spec.name}", self._compression)
            raise
        return section


def _require_fit(size: int, spec: TableSpec, rows: int) -> None:
    try:
        check_frame_size(size + _HEADER_ROOM)
    except ExhaustedError as error:
        raise ExhaustedError(
            f"table {spec.name} has {rows} rows for one shard in one push, and {error}; "
            "sum repeated ids first, or push smaller batches"
        ) from None
