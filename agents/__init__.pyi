from .agent import DQNAgent as DQNAgent
from .config import DQNConfig as DQNConfig
from .update import Loss as Loss
from .update import UpdateResult as UpdateResult
from .update import td_loss as td_loss
