"""Leaves out the rows that change nothing, such as padding: in forward by rewriting a trace, in backward a graph."""
