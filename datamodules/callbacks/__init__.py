"""Lightning callbacks that work on batches once they are on the device."""
