"""The `jpulse` command."""
