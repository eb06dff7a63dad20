"""A kernel argument that holds several named tuples of one type, so that one launch serves all of them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any


class TableList[Table: tuple[Any, ...]]:
    """Constant tables of one named-tuple type. A kernel parameter annotated `TableList[Table]` is indexed at run time.

    It is passed as an array with a row of words for each table: its scalars, and its arrays' addresses and shapes.
    """

    def __init__(self, tables: Iterable[Table]) -> None:
        self.tables = list(tables)
        self._encodings: dict[object, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Addresses are valid only in this process."""
        return TableList, (self.tables,)

    def __getitem__(self, index: Any) -> Table:
        return self.tables[index]

    def get_encoding(self, device_key: object, encode: Callable[["TableList[Table]"], Any]) -> Any:
        """Return the result of `encode`, which is computed once for each `device_key`."""
        if device_key not in self._encodings:
            self._encodings.setdefault(device_key, encode(self))
        return self._encodings[device_key]


class LazyTableList[Table: tuple[Any, ...]]:
    """`count` tables, each of which `build_table` makes from its index when it is first needed."""

    def __init__(self, build_table: Callable[[int], Table], count: int) -> None:
        self._build_table, self._count, self._lock = build_table, count, threading.Lock()
        self._tables: dict[int, Table] = {}
        self._table_list = TableList[Table](())

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker builds only the tables that it needs."""
        return LazyTableList, (self._build_table, self._count)

    def require_tables(self, indices: Sequence[int]) -> TableList[Table]:
        """Return a list that has the tables of `indices`, of which there must be at least one. Ignore its others."""
        with self._lock:
            if new_tables := {index: self._build_table(index) for index in indices if index not in self._tables}:
                self._tables |= new_tables
                placeholder = self._tables[indices[0]]
                self._table_list = TableList(self._tables.get(index, placeholder) for index in range(self._count))
            return self._table_list
