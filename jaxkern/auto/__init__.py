"""The automatic estimators."""
