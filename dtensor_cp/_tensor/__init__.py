"""The DTensor that knows the order of its tokens. It dispatches ops through a table of rules."""
