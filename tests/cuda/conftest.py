from .place import on_cuda  # noqa: F401
