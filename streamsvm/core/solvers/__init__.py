"""The solvers of the kernel dual problem, and the selection among them."""
