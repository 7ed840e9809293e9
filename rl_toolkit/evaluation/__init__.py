"""Playing episodes with a policy, to score it or to record it."""
