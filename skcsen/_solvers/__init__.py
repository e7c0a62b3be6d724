"""Recovery algorithms, as functions that solve a batch or return a ``BatchSolver``."""
