"""Count what one rank of a real job does in a step, on any machine."""
