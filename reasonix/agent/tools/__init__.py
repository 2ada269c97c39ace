"""Tools: describing them to a model, and answering its calls."""
