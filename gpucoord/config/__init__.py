"""The config file: where it is, reading it, and editing it without losing comments."""
