"""The transform of a line that is spread over the ranks."""
