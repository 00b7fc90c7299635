"""What the columns of a table hold, and their encoding as features."""
