"""Callbacks: the forms in which they are given, the map from devices to them, and their tracing into typed nodes."""
