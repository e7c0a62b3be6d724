"""Numba kernels, which take and return arrays and do not depend on estimators.

Kernels are serial and release the GIL; callers run them on chunks of rows in parallel
threads. Arguments are positional. Arrays must be C-contiguous and writable, because any
other layout or flag triggers another compilation.

Unless a kernel states otherwise, ``atoms`` has shape (n, m), for ``n`` atoms of unit norm
and ``m`` measurements, and ``gram[j]`` holds the correlation of every atom with atom ``j``.
If ``gram`` is empty, the Gram matrix is too large to store, and kernels compute its
entries on demand.
"""
