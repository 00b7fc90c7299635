"""The Nyström problem: a model on a few landmark rows, fitted to all rows in the primal."""
