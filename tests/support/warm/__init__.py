"""Cheap starts. Python's start and its imports are most of a short process, so the labs fork warm processes."""
