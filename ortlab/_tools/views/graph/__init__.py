"""The picture of a step: nodes -> tree of items -> outline of visible rows -> layout -> SVG, PNG or text."""
