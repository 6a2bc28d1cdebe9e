"""Attention over one stage, on one device. Needs no process group."""
