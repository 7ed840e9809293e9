from .actor_critic.agent import ActorCriticAgent as ActorCriticAgent
from .config import DQNConfig as DQNConfig
from .dqn import DQNAgent as DQNAgent
from .dqn_loss import Loss as Loss
from .dqn_loss import td_loss as td_loss
from .update import UpdateResult as UpdateResult
