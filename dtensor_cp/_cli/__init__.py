"""The ``dtensor-cp`` command."""
