"""The streaming graph: immutable nodes, what they do, and how they print. It imports no other stage."""
