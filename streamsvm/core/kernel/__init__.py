"""The computation of kernel values: one row at a time through a cache, or in blocks (tiles)."""
