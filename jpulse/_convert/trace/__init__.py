"""From a function to its traces at concrete lengths. It imports no other stage."""
