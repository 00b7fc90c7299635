"""The steps from a file's bytes to a data set. `io.dataset` puts them in order."""
