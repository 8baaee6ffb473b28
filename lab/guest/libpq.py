"""SQL sessions through libpq: starting psql costs a good part of a second under emulation."""

import ctypes
import os
import pwd
from functools import cache
from typing import Self

from guest.check import Failure

_CONNECTION_OK = 0
_COMMAND_OK, _TUPLES_OK = 1, 2


class SqlError(Failure):
    """PostgreSQL refused a connection or a statement."""


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libpq.so.5")
    for name in ("PQconnectdbParams", "PQexecParams"):
        getattr(library, name).restype = ctypes.c_void_p
    for name in ("PQerrorMessage", "PQgetvalue"):
        getattr(library, name).restype = ctypes.c_char_p
    return library


def _strings(values: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(values) + 1))(*(value.encode() for value in values))


class Session:
    """One connection, opened as the given system user so that peer authentication passes."""

    def __init__(self, system_user: str, **keywords: str) -> None:
        self._pq = _library()
        os.seteuid(pwd.getpwnam(system_user).pw_uid)
        try:
            names, values = _strings(list(keywords)), _strings(list(keywords.values()))
            self._connection = ctypes.c_void_p(self._pq.PQconnectdbParams(names, values, 0))
        finally:
            os.seteuid(0)
        if self._pq.PQstatus(self._connection) != _CONNECTION_OK:
            error = self._error()
            self.close()
            raise error
        self.pid: int = self._pq.PQbackendPID(self._connection)

    def rows(self, statement: str, *parameters: str | int) -> list[list[str]]:
        """Runs one statement with $1, $2, ... Values come back as text, and NULL as ""."""
        values = _strings([str(parameter) for parameter in parameters])
        result = ctypes.c_void_p(
            self._pq.PQexecParams(
                self._connection, statement.encode(), len(parameters), None, values, None, None, 0
            )
        )
        try:
            if self._pq.PQresultStatus(result) not in (_COMMAND_OK, _TUPLES_OK):
                raise self._error()
            columns = range(self._pq.PQnfields(result))
            return [
                [self._pq.PQgetvalue(result, row, column).decode() for column in columns]
                for row in range(self._pq.PQntuples(result))
            ]
        finally:
            self._pq.PQclear(result)

    def value(self, statement: str, *parameters: str | int) -> str:
        return self.rows(statement, *parameters)[0][0]

    def close(self) -> None:
        self._pq.PQfinish(self._connection)
        self._connection = ctypes.c_void_p()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _error(self) -> SqlError:
        return SqlError(self._pq.PQerrorMessage(self._connection).decode().strip())
