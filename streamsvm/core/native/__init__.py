"""All code that depends on Numba's internals, and the conventions of compiled code."""
