"""Array, linear-algebra and threading tools that know no statistical model."""
