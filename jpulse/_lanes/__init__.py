"""Many streams' states in one pool, stepped seat by seat."""
