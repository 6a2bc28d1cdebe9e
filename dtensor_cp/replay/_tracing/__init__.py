"""A model's step on any number of ranks, from shapes alone: its rows and its time."""
