"""TRL: its trainers on context groups, their other models, and its fused heads."""
