"""``dtensor-cp demo``: trains a model on several ranks, beside one process."""
