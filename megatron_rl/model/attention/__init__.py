"""The kinds of attention, one to a file, and the core that they share."""
