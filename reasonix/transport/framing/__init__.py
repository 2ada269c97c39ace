"""Framings: the ways in which a body is cut into events."""
