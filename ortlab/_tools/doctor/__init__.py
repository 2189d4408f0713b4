"""Checks an installation, and swaps its runtime. It imports neither torch nor ORT for that, as they may be broken."""
