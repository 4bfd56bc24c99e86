"""Fixed-point arithmetic on stored ring values. Rules compute with it, and it knows no tensors."""
