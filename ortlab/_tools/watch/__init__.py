"""`ortlab.watch`: follows a long run, and stops it at the first NaN."""
