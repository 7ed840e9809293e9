"""What a run is made from and what it leaves: settings, recipes, the folder and checkpoints."""
