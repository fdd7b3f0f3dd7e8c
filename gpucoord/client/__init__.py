"""What acts for a user: the connection to the coordinator, and their own access to nodes."""
