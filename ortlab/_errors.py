"""The errors and warnings that ortlab raises on its own account."""


class OrtlabError(RuntimeError):
    """ortlab cannot do what was asked; the message names the cause."""


class StrictError(OrtlabError):
    """With `strict=True`, tensor work would have been left in PyTorch."""


class OrtlabWarning(UserWarning):
    """Something that the user would want to know, though the numbers are right."""
