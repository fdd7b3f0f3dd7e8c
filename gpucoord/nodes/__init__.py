"""Reaching nodes, and the programs that are sent to them."""
