"""Which provider serves a turn, what follows a failure, and what it all cost."""
