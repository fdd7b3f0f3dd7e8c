"""Finding the lease that a command is about."""
