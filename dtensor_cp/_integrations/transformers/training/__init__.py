"""What a training loop needs around the style: its batches, a switch, and Transformers' Trainer."""
