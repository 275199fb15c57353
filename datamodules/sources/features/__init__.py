"""The .npy feature sets of MSCOCO and JourneyDB."""
