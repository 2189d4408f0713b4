"""Where ortlab's tracing differs from torch.compile's. `table.py` lists the patches, each with its reason.

A patch runs in place of a function of Dynamo, and is given that function first, as `plain`.
"""
