"""Kernel formulas, their algebra, their parameters and their Gram matrices."""
