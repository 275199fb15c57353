"""From records to samples, and from samples to a batch. Pixels stay uint8."""
