"""Fixed and equal parameters, for any model.

Fixed values, equalities and a model's own ties are linear in its flat parameters, so together they are A θ = b.
`selection` finds the numbers that a request names, `equations` derives A and b, and `subspace` solves them.
`whole_arrays` sets aside the specs that are fixed as wholes, which need no equations.
`constraint_set` then holds all that follows: the M-step, the projection and the count of restrictions.
"""
