"""Where ortlab's tracing differs from torch.compile's. `table.py` puts the patches in order, and applies them.

Each patch names its targets in Dynamo and its test. Its docstring says why it is needed.
"""
