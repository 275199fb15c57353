"""The DataModules, and all that knows about Lightning, ranks and checkpoints."""
