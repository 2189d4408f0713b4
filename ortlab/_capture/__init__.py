"""From `wrapped(x)` to traced graphs: the wrapper, tracing, PythonOps and transitions."""
