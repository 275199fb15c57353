"""What is worked out once from users' data, and kept on the node's disk."""
