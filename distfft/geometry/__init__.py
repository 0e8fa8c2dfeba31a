"""Boxes and the ways to cut an array into them, and its elements' types and positions. No MPI, no devices."""
