"""An `Integration` for each library that we support. `_style/integration.py` lists them."""
