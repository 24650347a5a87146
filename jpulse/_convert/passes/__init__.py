"""Functions from a graph to a graph. They import the graph alone."""
