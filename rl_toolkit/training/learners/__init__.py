"""Learners turn stored steps into updates."""
