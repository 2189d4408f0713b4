"""Where the whole sweep differs from PyTorch. docs/testing.md says why."""

# The entry, and the variation of its values or the form in which it fails.
DIFFERENCES = [
    ("F.linear_cross_entropy", "large mean"),
    ("F.linear_cross_entropy:chunked", "large mean"),
    ("trapz", "large mean"),
    ("trapezoid", "large mean"),
    ("F.scaled_dot_product_attention", "large mean"),
    ("linalg.norm", "large"),
]
