"""Matrix-free sparse solvers, which need only products with an operator and its adjoint."""
