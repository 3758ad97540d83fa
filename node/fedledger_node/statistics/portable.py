"""Math functions whose results are bit-identical on every CPU, unlike those of libm and BLAS.

They use only `+ - * /` and the square root, whose results IEEE 754 specifies exactly.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from fedledger_node.statistics.arrays import Doubles
from fedledger_node.statistics.jit import kernel

_LN2 = 0.6931471805599453
_EXP_SQUARINGS = 10
_EXP_TAYLOR_TERMS = 10
_MAX_JACOBI_SWEEPS = 60


def exp(x: ArrayLike) -> Doubles:
    """Return e^x elementwise, with a relative error below 1e-12 for |x| up to 100."""
    reduced = np.asarray(x, np.float64) / 2**_EXP_SQUARINGS
    result = np.ones_like(reduced)
    for term in range(_EXP_TAYLOR_TERMS, 0, -1):
        result = 1 + result * reduced / term
    for _ in range(_EXP_SQUARINGS):
        result = result * result
    return np.asarray(result)


@kernel
def _sum_odd_series(x: float, square: float) -> float:
    """Return atanh(x) if `square` is x², or atan(x) if it is -x². |x| must be below 0.2."""
    total = 0.0
    for power in range(21, 0, -2):
        total = total * square + 1.0 / power
    return x * total


@kernel
def _compute_sine(turns: float) -> float:
    turns -= float(np.floor(turns + 0.5))
    if abs(turns) > 0.25:
        turns = math.copysign(0.5, turns) - turns
    x = 2 * math.pi * turns
    total = 1.0
    for n in range(20, 0, -2):
        total = 1.0 - total * (x * x) * (1.0 / (n * (n + 1)))
    return x * total


@kernel
def compute_sine(turns: Doubles) -> Doubles:
    """Return sin(2π · turns) for a vector of angles. Add 0.25 to `turns` to get the cosine."""
    result = np.empty(len(turns))
    for i in range(len(turns)):
        result[i] = _compute_sine(turns[i])
    return result


@kernel
def log(values: Doubles) -> Doubles:
    """Return the natural logarithm of a vector of positive `values`."""
    result = np.empty(len(values))
    for i in range(len(values)):
        mantissa, exponent = math.frexp(values[i])
        if mantissa < 0.7:
            mantissa *= 2
            exponent -= 1
        x = (mantissa - 1) / (mantissa + 1)
        result[i] = 2 * _sum_odd_series(x, x * x) + exponent * _LN2
    return result


@kernel
def compute_central_angle(
    lat: Doubles, lon: Doubles, other_lat: Doubles, other_lon: Doubles
) -> Doubles:
    """Return the central angle, in radians, between pairs of coordinates given in degrees."""
    result = np.empty(len(lat))
    for i in range(len(lat)):
        lat_sine = _compute_sine((other_lat[i] - lat[i]) / 720)
        lon_sine = _compute_sine((other_lon[i] - lon[i]) / 720)
        cosines = _compute_sine(lat[i] / 360 + 0.25) * _compute_sine(other_lat[i] / 360 + 0.25)
        haversine = abs(lat_sine * lat_sine + cosines * lon_sine * lon_sine)
        x = math.sqrt(haversine) / (1 + math.sqrt(abs(1 - haversine)))
        for _ in range(2):  # Halve the angle twice, into the range where the series is accurate.
            x /= 1 + math.sqrt(1 + x * x)
        result[i] = 16 * _sum_odd_series(x, -x * x)
    return result


@kernel
def compute_eigenvectors(symmetric: Doubles) -> tuple[Doubles, Doubles]:
    """Diagonalize the matrix `symmetric` with the cyclic Jacobi method.

    Returns:
        The unsorted eigenvalues, and a matrix whose rows are the corresponding eigenvectors.
    """
    matrix = symmetric.copy()
    size = len(symmetric)
    vectors = np.eye(size)
    tolerance = 1e-18 * np.abs(matrix).max()
    for _ in range(_MAX_JACOBI_SWEEPS):
        rotated = False
        for p in range(size):
            for q in range(p + 1, size):
                if abs(matrix[p, q]) <= tolerance:
                    continue
                rotated = True
                theta = (matrix[q, q] - matrix[p, p]) / (2 * matrix[p, q])
                tan = math.copysign(1.0, theta) / (abs(theta) + math.sqrt(theta * theta + 1))
                cos = 1 / math.sqrt(tan * tan + 1)
                _rotate_pair(matrix[p], matrix[q], cos, tan * cos)
                _rotate_pair(matrix[:, p], matrix[:, q], cos, tan * cos)
                _rotate_pair(vectors[p], vectors[q], cos, tan * cos)
                matrix[p, q] = matrix[q, p] = 0.0
        if not rotated:
            break
    return np.diag(matrix).copy(), vectors


@kernel
def _rotate_pair(x: Doubles, y: Doubles, cos: float, sin: float) -> None:
    """Apply a Givens rotation to the vectors `x` and `y` in place."""
    for i in range(len(x)):
        x[i], y[i] = cos * x[i] - sin * y[i], sin * x[i] + cos * y[i]


@kernel
def multiply_matrices(left: Doubles, right: Doubles) -> Doubles:
    """Return `left @ right`, accumulated in a fixed order."""
    result = np.zeros((left.shape[0], right.shape[1]))
    for i in range(left.shape[0]):
        for k in range(left.shape[1]):
            for j in range(right.shape[1]):
                result[i, j] += left[i, k] * right[k, j]
    return result
