"""What a model computes inside, as numbers for pictures."""
