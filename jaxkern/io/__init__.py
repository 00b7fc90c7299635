"""Files: tables and LIBSVM data, their preprocessing, and saved models."""
