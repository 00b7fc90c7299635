"""Figures. Each function draws on `ax`, or on a new pyplot figure, and returns the axes."""

from jaxkern.plot.kernels import gram, kernel_shape, spectrum
from jaxkern.plot.plane import boundary, lift
from jaxkern.plot.results import predictions, relevance
from jaxkern.plot.searches import history, landscape

__all__ = [
    "boundary",
    "gram",
    "history",
    "kernel_shape",
    "landscape",
    "lift",
    "predictions",
    "relevance",
    "spectrum",
]
