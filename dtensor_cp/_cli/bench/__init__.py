"""`dtensor-cp bench`: speed and memory, beside the ideal and the peers."""
