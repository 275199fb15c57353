"""Which records each step holds: pure functions of seed, epoch, sizes and batch."""
