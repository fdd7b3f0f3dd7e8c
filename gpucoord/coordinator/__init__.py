"""The one process that owns the ledger: its cycle and its socket."""
