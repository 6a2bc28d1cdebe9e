"""Transformers models run without this. It spares them S x S masks and eager attention's scores."""
