"""What the whole sweep expects. docs/testing.md explains the differences."""

DIFFERENCES = {}
