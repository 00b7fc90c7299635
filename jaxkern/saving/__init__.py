"""Model files: jaxkern's own format, and LIBSVM's."""
