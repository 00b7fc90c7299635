"""Kernel matrices: traced, stored or in tiles, with their products and one pullback."""
