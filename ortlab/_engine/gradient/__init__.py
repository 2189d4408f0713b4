"""From a forward graph to one optimized joint graph of forward and backward."""
