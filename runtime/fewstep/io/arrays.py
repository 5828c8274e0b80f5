"""Arrays in a picture's settings, such as its latents or its mask."""

from dataclasses import dataclass
from typing import Any, Self

import xxhash
from numpy.typing import NDArray

from fewstep.errors import RequestError


@dataclass(frozen=True)
class Array:
    """It compares, prints and encodes as its digest alone, so settings stay small in a PNG or a log."""

    digest: str

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        return cls(xxhash.xxh3_128_hexdigest(repr(array.shape).encode() + array.tobytes()))._holding(_array=array)

    @property
    def array(self) -> Any:
        if "_array" not in vars(self):
            raise RequestError(f"These settings hold only the digest of an array, {self.digest}. Give the array.")
        return vars(self)["_array"]

    def _holding(self, **hidden: object) -> Self:
        vars(self).update(hidden)  # not fields, which would be encoded
        return self
