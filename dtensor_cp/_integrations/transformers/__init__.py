"""Support for Transformers: masks, attention, experts, generation and its Trainer."""
