"""Frozen types, lease states, and the spelling of times and sizes. No I/O."""
