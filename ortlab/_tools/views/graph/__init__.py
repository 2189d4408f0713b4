"""The picture of a step.

Python arranges the nodes as a tree and packs it as a scene. From there on all is JavaScript (script/): the visible
rows, their layout, SVG, text and details. A browser runs it for the live view, and QuickJS for pictures and text.
"""
