"""From a scheduled graph and a width to the JAX code of a step."""
