"""Turns a rank's schedule into programs and runs them, on any back end."""
