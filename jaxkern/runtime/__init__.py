"""What JAX and the process need: compiling, its cache, threads and the guard against a fork."""
