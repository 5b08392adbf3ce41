"""Building blocks for Numba kernels. Only Numba back ends import this package."""
