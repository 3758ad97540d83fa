"""The NumPy array types of the whole node."""

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
Doubles = NDArray[np.float64]
Float32Array = NDArray[np.float32]
FloatArray = NDArray[np.floating]
IndexArray = NDArray[np.intp]
Int64Array = NDArray[np.int64]
UInt8Array = NDArray[np.uint8]
UInt32Array = NDArray[np.uint32]
UInt64Array = NDArray[np.uint64]
UnsignedArray = NDArray[np.unsignedinteger]
