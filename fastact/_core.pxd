# The entry points that __init__.pxd wraps. Other modules should cimport fastact instead.
# Modules that were compiled against these signatures check them at import.

from cython cimport floating


cdef int map_views(
    const char *activation,
    bint derivative,
    bint times_dy,
    const floating[:] x,
    const floating[:] dy,
    floating[:] out,
    double param0,
    double param1,
    double param2,
) except -1 nogil

cdef int reduce_views(
    const char *function,
    bint backward,
    const floating[:, :, :] x,
    const floating[:, :, :] dy,
    floating[:, :, :] out,
    double number,
) except -1 nogil

cdef int norm_views(
    const char *function,
    bint backward,
    const floating[:, :, :] x,
    const floating[:, :, :] dy,
    const floating[:] weight,
    const floating[:] bias,
    floating[:, :, :] out,
    double eps,
) except -1 nogil
