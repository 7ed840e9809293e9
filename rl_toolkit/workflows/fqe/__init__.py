"""Off-policy evaluation: fitted Q evaluation (FQE), with a doubly robust correction."""
