"""From a family of traces to a graph, with a rule for each primitive that meets a time axis."""
