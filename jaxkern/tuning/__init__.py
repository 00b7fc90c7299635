"""Folds, validation losses and the descent over hyperparameters."""
