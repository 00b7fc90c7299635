"""A Gaussian process on any number of rows, by landmarks and cells. `gp.local` has the algebra.

Every program works on one cell, so nothing is compiled again for another number of rows, and memory
holds one cell's matrices for each thread. Use these with float64 enabled.
"""
