"""Many starts and many candidates: how EM, which finds a local optimum, is led to the best one.

`sweep` decides what to do next, from each candidate's `standing`. It hands out two kinds of work. A `screening`
runs one generation of starts on a sample. A `refinement` runs on the whole data, and describes the result.
"""
