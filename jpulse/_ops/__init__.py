"""Stream ops: frozen descriptions of one stream's op, with explicit state."""
