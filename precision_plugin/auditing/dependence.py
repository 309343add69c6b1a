"""Which tensors were computed from which others."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage


class Dependence:
    """Marks a tensor with a bit of its own, which every op passes on to its outputs."""

    def __init__(self) -> None:
        self._bits: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._count = 0

    def mark(self, tensor: Tensor) -> int:
        bit, self._count = 1 << self._count, self._count + 1
        self._bits[tensor.untyped_storage()] = self.of([tensor]) | bit
        return bit

    def of(self, tensors: Iterable[Tensor]) -> int:
        """Return the bits of all the marked tensors that these depend on."""
        bits = 0
        for tensor in tensors if self._count else ():
            bits |= self._bits.get(tensor.untyped_storage(), 0)
        return bits

    def pass_on(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        bits = self.of(inputs)
        for tensor in outputs if self._count else ():
            if bits:
                self._bits[tensor.untyped_storage()] = bits
            else:
                self._bits.pop(tensor.untyped_storage(), None)

    def clear(self) -> None:
        self._bits.clear()
