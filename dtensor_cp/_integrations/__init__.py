"""What the style knows of other libraries. None is imported unless the model comes from it."""
