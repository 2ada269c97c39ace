"""The broker as an HTTP server: its listener and its connections."""
