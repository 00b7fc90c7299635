"""One quadratic program, its projected-gradient loop and its implicit derivative."""
