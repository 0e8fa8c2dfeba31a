"""Case files: reading, running, validating and timing them, through the public interface alone."""
