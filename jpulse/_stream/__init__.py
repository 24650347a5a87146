"""What every stream has, whether `pulsify` or `from_step` made it: arguments, state, steps and an end."""
