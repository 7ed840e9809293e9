"""Settings and recipes: what a run is made from."""
