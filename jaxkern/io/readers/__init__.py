"""From a file's bytes to a `Table` or a `Matrix`, by format. `io.dataset` picks the reader."""
