"""Random-access records with columnar metadata. Nothing here decodes an image."""
