"""Updates of the td3 and sac presets, against the same updates written in PyTorch."""

import copy

import numpy as np
import pytest
from continuous_envs import sampled
from gymnasium import spaces

import rl_toolkit as rl
from rl_toolkit.agents import ActorCriticAgent

torch = pytest.importorskip("torch")
SIZE, ROWS = 2, 12


def twin_of(agent):
    named = agent.model.named_parameters()
    return {path: torch.tensor(x.numpy(), requires_grad=True) for path, x in named}


def mlp(weights, hidden, output, x):
    def layer(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    return layer(output, layer(hidden, x).relu())


def policy(weights, obs):
    return mlp(weights, "policy.0.0", "policy.1", obs)


def critics(weights, obs, action):
    x = torch.cat([obs, action], 1)
    return [mlp(weights, f"critics.{i}.hidden.0", f"critics.{i}.output", x)[:, 0] for i in (0, 1)]


def squashed_sample(weights, obs, normal):
    mean, log_std = policy(weights, obs).chunk(2, 1)
    gaussian = torch.distributions.Normal(mean, log_std.exp())
    squashed = torch.distributions.TransformedDistribution(
        gaussian, [torch.distributions.TanhTransform(cache_size=1)]
    )
    action = squashed.transforms[0](mean + log_std.exp() * normal)
    return action, squashed.log_prob(action).sum(1)


def td3(weights, target, batch, draw):
    obs, action, reward, next_obs, terminated = batch
    next_action = (policy(target, next_obs).tanh() + (0.2 * draw()).clamp(-0.5, 0.5)).clamp(-1, 1)
    y = reward + 0.99 * (1 - terminated) * torch.minimum(*critics(target, next_obs, next_action))
    of_critics = sum(((q - y.detach()) ** 2).mean() for q in critics(weights, obs, action))
    return of_critics, -critics(weights, obs, policy(weights, obs).tanh())[0].mean()


def sac(weights, target, batch, draw):
    obs, action, reward, next_obs, terminated = batch
    alpha = weights["log_temperature"].detach().exp()
    next_action, next_log_p = squashed_sample(weights, next_obs, draw())
    soft_value = torch.minimum(*critics(target, next_obs, next_action)) - alpha * next_log_p
    y = (reward + 0.99 * (1 - terminated) * soft_value).detach()
    of_critics = sum(((q - y) ** 2).mean() for q in critics(weights, obs, action))
    own, log_p = squashed_sample(weights, obs, draw())
    of_policy = (alpha * log_p - torch.minimum(*critics(weights, obs, own))).mean()
    return of_critics, of_policy - weights["log_temperature"] * (log_p.detach() - SIZE).mean()


@pytest.mark.parametrize("losses", [td3, sac])
def test_three_updates(losses):
    env = sampled(spaces.Box(0, 10, (SIZE,)))
    config = rl.Recipe(algo=losses.__name__, net_arch=[8]).agent_config
    agent, target = (ActorCriticAgent.for_env(env, config, seed=seed) for seed in (0, 1))
    weights, frozen, generator = twin_of(agent), twin_of(target), np.random.default_rng(0)
    of_critics = [x for path, x in weights.items() if path.startswith("critics")]
    of_policy = [x for path, x in weights.items() if not path.startswith("critics")]
    adam = torch.optim.Adam(weights.values(), config.learning_rate)

    for update in range(3):
        obs, next_obs = generator.normal(size=(2, ROWS, 3))
        unit, reward = generator.uniform(-1, 1, (ROWS, SIZE)), generator.normal(size=ROWS)
        terminated, stream = generator.random(ROWS) < 0.3, copy.deepcopy(agent.stream)
        result = agent.update(rl.Batch(obs, 5 + 5 * unit, reward, next_obs, terminated), target)

        batch = [torch.tensor(np.float32(x)) for x in (obs, unit, reward, next_obs, terminated)]
        critic_loss, policy_loss = losses(
            weights, frozen, batch, lambda s=stream: torch.tensor(s.normal((ROWS, SIZE)).numpy())
        )
        adam.zero_grad()
        critic_loss.backward(inputs=of_critics)
        if update % config.policy_delay == 0:
            policy_loss.backward(inputs=of_policy)
        adam.step()
        assert result.loss == pytest.approx(critic_loss.item(), rel=1e-5)
        for path, x in agent.model.named_parameters():
            np.testing.assert_allclose(x.numpy(), weights[path].detach(), atol=2e-6, err_msg=path)
