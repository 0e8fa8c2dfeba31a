"""Schedules on GPUs: their memory, and the ways in which data gets from one device to another."""
