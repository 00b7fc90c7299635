"""Data files, and the preprocessing of tables. Nothing here knows of a model."""
