"""From what the user named to the files and folders that hold one split."""
