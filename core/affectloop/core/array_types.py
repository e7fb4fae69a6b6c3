"""Aliases of the NumPy array types that signatures use."""

import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
Float32Array = NDArray[np.float32]
ByteArray = NDArray[np.uint8]
