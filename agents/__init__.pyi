from .actor_critic.agent import ActorCriticAgent as ActorCriticAgent
from .config import DQNConfig as DQNConfig
from .dqn import DQNAgent as DQNAgent
from .update import Loss as Loss
from .update import UpdateResult as UpdateResult
from .update import td_loss as td_loss
