"""Finds an array's memory, without copying it."""

from __future__ import annotations

import ctypes
import math
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_ssize_t, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

from goccl import _capi
from goccl._memory import Allocation


class Memory(NamedTuple):
    """Where an array's elements are, and what they are."""

    address: int
    elements: int
    type: int
    cuda: bool
    read_only: bool
    owner: object  # A reference that keeps the memory from being freed or moved.

    def buffer(self) -> _capi.Buffer:
        return _capi.Buffer(self.address, self.elements, None, self.type, self.cuda)


def memory_of(name: str, array: Any, stream: int) -> Memory:
    """Find an array's memory through whichever protocol it has. `name` is what error messages call it."""
    try:
        view = memoryview(array)
    except (TypeError, ValueError, BufferError):
        if hasattr(array, "__array_interface__"):  # NumPy has no format for bfloat16 and the like.
            return _from_interface(name, array)
        if hasattr(array, "__dlpack__"):
            try:
                return _from_dlpack(name, array, stream)
            except BufferError as refusal:
                raise ValueError(f"goccl: {name} cannot be shared through DLPack: {refusal}") from None
        if isinstance(array, Allocation):
            return Memory(
                array.__cuda_array_interface__["data"][0], array.size, _capi.TYPES.index("uint8"), True, False, array
            )
        raise TypeError(f"goccl: {name} is a {type(array).__name__}, which has no buffer and no __dlpack__") from None
    kind = _capi.glue().gocclPythonType(view.format.encode(), c_ssize_t(view.itemsize))
    _check_layout(name, kind >= 0, getattr(array, "dtype", view.format), view.c_contiguous)
    described = (c_void_p * 10)()  # A Py_buffer, which begins with the address.
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), described, 0)
    address = described[0] or 0
    ctypes.pythonapi.PyBuffer_Release(described)
    return Memory(address, view.nbytes // view.itemsize, kind, False, view.readonly, view)


def _check_layout(name: str, known: bool, element: object, contiguous: bool) -> None:
    if not known:
        raise TypeError(f"goccl: {name} has elements of {element}, which is not one of {', '.join(_capi.TYPES)}")
    if not contiguous:
        raise ValueError(f"goccl: {name} is not contiguous in C order; pass a copy that is")


def _from_interface(name: str, array: Any) -> Memory:
    interface, element = array.__array_interface__, str(getattr(array, "dtype", "an unknown type"))
    _check_layout(name, element in _capi.TYPES, element, interface.get("strides") is None)
    address, read_only = interface["data"]
    read_only = read_only or "__ref" in interface  # A NumPy scalar exposes only a copy of itself.
    return Memory(
        address, math.prod(interface["shape"]), _capi.TYPES.index(element), False, read_only, (array, interface)
    )


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("offset", c_uint64)),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (("version", c_uint64), ("owner", c_void_p * 2), ("flags", c_uint64), ("tensor", _Tensor))


_IS_CUDA = {1: False, 2: True, 3: False, 13: True}  # CPU, CUDA, pinned and managed memory.
_TYPE_NAMES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    5: "complex{}",
    6: "bool",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
}
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _from_dlpack(name: str, array: Any, stream: int) -> Memory:
    """Find an array's memory through DLPack. The capsule is not consumed, so its own destructor frees the tensor."""
    cuda = _IS_CUDA.get(int(array.__dlpack_device__()[0]))
    if cuda is None:
        raise TypeError(f"goccl: {name} is neither in host memory nor in CUDA memory")
    if hasattr(array, "is_neg") and array.is_neg():
        raise ValueError(f"goccl: {name} is a negated view, which DLPack cannot show; call resolve_neg()")
    order = {"stream": stream or 1} if cuda else {}  # DLPack calls the default stream 1.
    try:
        capsule = array.__dlpack__(max_version=(1, 1), **order)
    except TypeError:
        capsule = array.__dlpack__(**order)
    pointer, flags = _capsule_pointer(capsule, _capsule_name(capsule)), 0
    if _capsule_name(capsule) == b"dltensor":
        tensor = _Tensor.from_address(pointer)
    else:
        versioned = _VersionedTensor.from_address(pointer)
        tensor, flags = versioned.tensor, versioned.flags

    elements, contiguous = 1, True
    for axis in reversed(range(tensor.ndim)):
        contiguous &= not tensor.strides or tensor.shape[axis] == 1 or tensor.strides[axis] == elements
        elements *= tensor.shape[axis]
    element = _TYPE_NAMES.get(tensor.code, "").format(tensor.bits)
    _check_layout(
        name, element in _capi.TYPES and tensor.lanes == 1, getattr(array, "dtype", element), contiguous or not elements
    )
    # DLPack's two lowest flags mean read-only and copied, and a result written to a copy would be lost. JAX's and
    # TensorFlow's arrays are immutable, but set neither flag.
    read_only = bool(flags & 3) or type(array).__module__.startswith(("jax", "tensorflow"))
    return Memory((tensor.data or 0) + tensor.offset, elements, _capi.TYPES.index(element), cuda, read_only, capsule)
