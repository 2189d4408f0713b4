"""Checks an installation. It imports neither torch nor ORT itself, so it works when they are broken."""
