"""What a team's step reports about each player. Its environment writes it, and replay reads it."""

# The keys in `info`. Each holds an array with one entry for each possible player.
REWARDS_KEY, STATUS_KEY = "player_rewards", "player_status"
# A player's status in a step. With the last two, the player acted for the last time.
ABSENT, ACTED, TRUNCATED, TERMINATED = range(4)
