"""Components: the distributions from which mixtures and hidden Markov models are composed."""
