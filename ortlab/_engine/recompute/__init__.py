"""Chooses which forward values are stashed and which are rebuilt, and cuts a joint graph accordingly."""
