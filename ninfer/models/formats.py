"""How a model stores what it remembers of a sequence."""

from dataclasses import dataclass
from typing import Self

from ..backend.operands import KvFormat, StateFormat


@dataclass(frozen=True)
class StateFormats:
    keys: KvFormat = KvFormat.BF16
    values: KvFormat = KvFormat.BF16
    recurrent: StateFormat = StateFormat.FP32

    @classmethod
    def named(cls, kv_dtype: str, linear_state_dtype: str) -> Self:
        keys, values = ("fp8", "nvfp4") if kv_dtype == "k8v4" else (kv_dtype, kv_dtype)
        return cls(KvFormat[keys.upper()], KvFormat[values.upper()], StateFormat[linear_state_dtype.upper()])


UNQUANTIZED = StateFormats()
