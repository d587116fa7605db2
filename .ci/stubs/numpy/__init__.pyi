# Replaces NumPy's own stubs for mypy, which takes over ten minutes to resolve their overloads on this package.
# An array stays distinct from every other type; the results of NumPy's functions and operators are unchecked.
from typing import Any

class ndarray[Shape = Any, DType = Any]:
    def _apply_operator(self, *operands: Any) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...
    def __eq__(self, other: object) -> Any: ...
    def __ne__(self, other: object) -> Any: ...
    __lt__ = __le__ = __gt__ = __ge__ = _apply_operator
    __neg__ = __pos__ = __invert__ = __abs__ = __float__ = __int__ = __index__ = __bool__ = _apply_operator
    __getitem__ = __setitem__ = __contains__ = __iter__ = __len__ = _apply_operator
    __add__ = __radd__ = __iadd__ = _apply_operator
    __sub__ = __rsub__ = __isub__ = _apply_operator
    __mul__ = __rmul__ = __imul__ = _apply_operator
    __truediv__ = __rtruediv__ = __itruediv__ = _apply_operator
    __floordiv__ = __rfloordiv__ = __ifloordiv__ = _apply_operator
    __mod__ = __rmod__ = __imod__ = _apply_operator
    __pow__ = __rpow__ = __ipow__ = _apply_operator
    __matmul__ = __rmatmul__ = __imatmul__ = _apply_operator
    __and__ = __rand__ = __iand__ = _apply_operator
    __or__ = __ror__ = __ior__ = _apply_operator
    __xor__ = __rxor__ = __ixor__ = _apply_operator
    __lshift__ = __rlshift__ = __ilshift__ = _apply_operator
    __rshift__ = __rrshift__ = __irshift__ = _apply_operator

def __getattr__(name: str) -> Any: ...
