"""The multivariate normal distribution: its kernels, covariance structures and emission."""
