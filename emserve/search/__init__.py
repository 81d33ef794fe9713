"""Many starts and many candidates: how EM, which finds a local optimum, is led to the best one."""
