"""The one way to users' storage, and how it fails."""
