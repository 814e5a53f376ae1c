"""The kinds of attention and MLP: their options, weights and costs. `model/` has the module of each."""
