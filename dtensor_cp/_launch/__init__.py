"""Local processes as ranks: starting them, joining them in a group, and ending them."""
