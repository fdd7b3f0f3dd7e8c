"""The types that the other packages share. Most are frozen, and nothing here does I/O."""
