"""The agent for continuous actions: Q-learning in which a policy network stands in for the argmax.

Its modules register their versions of the few functions that differ from DQN's.
"""
