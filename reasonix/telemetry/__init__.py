"""What otel.py is made of: spans, their attributes, and metrics."""
