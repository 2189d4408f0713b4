"""`ortlab.record`: the whole step of a cell, with its values."""
