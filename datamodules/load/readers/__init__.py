"""A reader for each kind of data. It gives the images and texts that a batch asks for."""
