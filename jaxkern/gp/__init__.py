"""Gaussian processes as pure JAX functions: likelihoods, and the posterior under a covariance."""
