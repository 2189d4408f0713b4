"""Words, tables and figures made from the records alone; nothing here imports torch."""
