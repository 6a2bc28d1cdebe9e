"""What every layer builds on: layouts, attention states, collectives and caches."""
