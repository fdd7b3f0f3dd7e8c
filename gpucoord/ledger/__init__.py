"""The SQLite file that remembers leases, events and undelivered orders and messages."""
