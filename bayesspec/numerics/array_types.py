"""Array type aliases. They document the element type; only shapes in docstrings say more."""

from typing import Any

from numpy.typing import NDArray

# NumPy's stubs widen the dtype of most arithmetic, so a stricter element type would need a cast on most lines.
type FloatArray = NDArray[Any]
type BoolArray = NDArray[Any]
type IndexArray = NDArray[Any]
type FloatLike = FloatArray | float
type DrawSize = int | tuple[int, ...]
