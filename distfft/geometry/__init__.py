"""Boxes and the ways to cut an array into them. Integers only: no MPI, no devices."""
