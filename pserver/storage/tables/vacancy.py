"""The error for a table that has given up its rows to make room for a load."""

from pserver_proto.errors import StateError


class VacantError(StateError):
    def __init__(self, table: str) -> None:
        super().__init__(
            f"table {table} has no rows: a load has removed them to make room for its own, and has "
            "not ended. If it was cut short, call load_model again"
        )
        self.table = table
