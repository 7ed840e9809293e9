"""Learners turn stored transitions into updates of the agent."""
