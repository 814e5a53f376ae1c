"""What runs a model on the ranks: process groups, the schedule, the optimizer and offloading."""
