"""From a step of the plan to a batch. Pixels stay uint8."""
