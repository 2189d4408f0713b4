"""Joins the regions of one traced call, and an optimizer, into one graph of standard ONNX operators for a file."""
