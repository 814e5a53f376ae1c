"""Training checkpoints that load in any layout. docs/checkpoints.md specifies the format, which must not change."""
