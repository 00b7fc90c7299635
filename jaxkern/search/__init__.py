"""`GradientSearchCV`, and what is built on it."""
