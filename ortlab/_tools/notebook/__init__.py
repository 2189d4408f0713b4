"""Everything that needs IPython or widgets. The engine and capture never import it."""
