"""One quadratic program, the methods that solve it, and its implicit derivative."""
