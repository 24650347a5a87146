"""What the nodes of a streaming graph do: when each frame is ready, and how a step makes it."""
