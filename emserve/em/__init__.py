"""The EM algorithm. It knows no model family, and does no I/O.

    ℓ(θ) = log Σ_z p(x, z; θ)  ≥  E_q log p(x, z; θ) − E_q log q(z)  =  Q(θ) + H  =  ELBO

    E-step: q = p(z | x; θ), with ℓ and H     iteration.e_step
    M-step: θ⁺, which raises Q                iteration.m_step
    Q                                         iteration.expected_log_joint
    ELBO                                      state.Update.elbo
    ℓ(t-1) ≤ ELBO(t) ≤ ℓ(t)                   iteration.bound_holds

`model` and `component` say what the algorithm asks of a model. `generalized` serves M-steps with no closed form.

Shapes: S runs of one model go together in a batch, with K components, on n rows of d columns.
`parameters` are named arrays [S, …], and `theta` is the same numbers flat, [S, P].
"""
