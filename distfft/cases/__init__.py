"""Case files: reading, running, validating and timing them."""
