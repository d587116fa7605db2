from typing import Any

from numpy import ndarray

type NDArray[T = Any] = ndarray[Any, T]
type ArrayLike = Any
type DTypeLike = Any
