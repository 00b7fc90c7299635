"""What a fitted model depends on, and what theory says of it."""
