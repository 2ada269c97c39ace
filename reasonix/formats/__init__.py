"""Text that strangers and other programs wrote: JSON, text files, SQLite files, OpenAI dicts."""
