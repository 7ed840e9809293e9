from .agent import DQNAgent as DQNAgent
from .config import DQNConfig as DQNConfig
from .learning import Loss as Loss
from .learning import UpdateResult as UpdateResult
from .learning import td_loss as td_loss
