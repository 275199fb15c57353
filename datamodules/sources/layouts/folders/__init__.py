"""The conventions by which a folder's images get their captions."""
