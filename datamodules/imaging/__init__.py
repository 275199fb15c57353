"""Image files: their formats, headers, decoding, colours and geometry."""
