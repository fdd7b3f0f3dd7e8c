"""The place on a node of a project that has travelled, and the results that its jobs leave there."""
