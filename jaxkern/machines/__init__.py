"""Each machine states a problem and reads a model from its solution."""
