"""Hidden Markov models: the family, and the recursions along a chain that it stands on."""
