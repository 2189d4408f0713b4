"""What fits: the peak of a step at any batch and length, under each setting."""
