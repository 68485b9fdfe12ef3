from collections.abc import Sequence
from typing import final

__all__ = ["VERSION", "Array", "Device", "Plan", "command"]

_Described = tuple[str, str, Sequence[int], Sequence[int], int]
_Scalars = Sequence[tuple[str, float]]

VERSION: str
PLAN_CACHE_BYTES: int

def command(arguments: Sequence[str]) -> int: ...

@final
class Device:
    def __new__(cls, name: str, threads: int | None) -> Device: ...

@final
class Array:
    @staticmethod
    def adopt(capsule: object) -> Array | None: ...
    @property
    def description(self) -> tuple[str, tuple[int, ...], tuple[int, ...], int]: ...
    @property
    def device(self) -> str: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...

@final
class Plan:
    def __new__(
        cls, device: Device, op: str, tensors: Sequence[_Described], settings: dict[str, object], tune: bool
    ) -> Plan: ...
    @staticmethod
    def output_shape(op: str, name: str, tensors: Sequence[_Described], settings: dict[str, object]) -> list[int]: ...
    @property
    def workspace(self) -> int: ...
    @property
    def host_bytes(self) -> int: ...
    def run(self, addresses: Sequence[int], stream: int, workspace: int, scalars: _Scalars) -> None: ...
    def evaluate(self, arrays: Sequence[Array], scalars: _Scalars) -> list[Array]: ...
