"""Off-policy evaluation by fitted Q evaluation (FQE; Le, Voloshin and Yue, 2019)."""
