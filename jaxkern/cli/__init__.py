"""The command line. Only `app` and `options` are imported for `--help`, and neither loads JAX."""
