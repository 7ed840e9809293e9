"""The training loop, compiled whole and in part: python benchmarks/loops.py [NAME ...]

Needs: pip install stable-baselines3 rejax==0.1.3 gymnax==0.0.9
"""

import sys

from contenders import CARTPOLE, COMMON, ours, peer
from timing import alternate, microseconds, report, run_named

# isort: split
import stable_baselines3 as sb3

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.envs.factory import EnvFactory

TENSOR_CARTPOLE = EnvFactory("rl_toolkit/CartPole-v1")


def rejaxs(kind, steps, per_iteration, **settings):
    import jax
    import rejax

    shared = {"learning_rate": 1e-3, "eps_start": 0.05, "eps_end": 0.05, "max_grad_norm": 10.0}
    algorithm = getattr(rejax, kind).create(env="CartPole-v1", **shared, **settings)
    state = [algorithm.init_state(jax.random.PRNGKey(0))]

    @jax.jit
    def advance(now):
        count = steps // per_iteration
        return jax.lax.fori_loop(0, count, lambda _, x: algorithm.train_iteration(x), now)

    def work():
        state[0] = jax.block_until_ready(advance(state[0]))
        return steps

    return work


def over_rejax():
    for n_envs, batch_size in (4, 32), (16, 64):
        steps, shared = 8000 * n_envs, {"batch_size": batch_size, "buffer_size": 2000}
        times = alternate(
            ours=ours(
                TENSOR_CARTPOLE, steps, n_envs=n_envs, train_freq=n_envs, loss="mse", **shared
            ),
            rejax=rejaxs(
                "DQN",
                steps // 2,
                n_envs,
                num_envs=n_envs,
                fill_buffer=COMMON["learning_starts"],
                target_update_freq=COMMON["target_update_interval"],
                polyak=0.0,
                ddqn=False,
                agent_kwargs={"activation": "relu"},
                **shared,
            ),
        )
        report(
            f"DQN, {n_envs} sub-environments, over rejax",
            times.ratio("rejax", "ours"),
            2.5,
            microseconds(times),
        )
    pqn = {"n_envs": 64, "train_freq": 2048, "batch_size": 128, "n_epochs": 2, "optimizer": "adam"}
    rollouts = {"num_envs": 64, "num_steps": 32, "num_minibatches": 16, "num_epochs": 2}
    times = alternate(
        ours=ours(TENSOR_CARTPOLE, 204_800, algo="pqn", **pqn),
        rejax=rejaxs("PQN", 102_400, 2048, td_lambda=0.65, **rollouts),
    )
    report("PQN over rejax", times.ratio("rejax", "ours"), 1.8, microseconds(times))


def over_sb3():
    times = alternate(ours=ours(TENSOR_CARTPOLE, 50_000), SB3=peer(sb3.DQN, CARTPOLE(), 2048))
    report("tensor CartPole over SB3", times.ratio("SB3", "ours"), 60, microseconds(times))


def sub_envs():
    times = alternate(25, **{str(n): ours(CARTPOLE, 8000, n_envs=n) for n in (1, 4, 16)})
    for n in "4", "16":
        report(
            f"{n} sub-environments over one",
            times.ratio(n, "1"),
            1,
            microseconds(times),
            at_most=True,
        )
    times = alternate(
        25, **{str(n): ours(CARTPOLE, 8000, n_envs=n, vectorization="sync") for n in (1, 16)}
    )
    report(
        "16 sync sub-environments over one",
        times.ratio("16", "1"),
        1,
        microseconds(times),
        at_most=True,
    )


def by_hand(steps):
    """The first workload, as a user would write it."""
    env, agent = CARTPOLE(), DQNAgent.for_env(CARTPOLE, DQNConfig(double=False), seed=0)
    target, replay = agent.clone(), rl.ReplayBuffer(COMMON["buffer_size"], seed=0)

    def work():
        obs, _ = env.reset(seed=len(replay))
        for step in range(1, steps + 1):
            action = agent.act(obs, epsilon=0.05)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            replay.add(obs, action, reward, next_obs, terminated, truncated)
            obs = env.reset()[0] if terminated or truncated else next_obs
            if step % 1000 == 0:
                target.sync(agent)
            if step % 4 == 0:
                agent.update(replay.sample(32), target)
        return steps

    return work


def own_loop():
    times = alternate(25, own=by_hand(8000), trainer=ours(CARTPOLE, 8000))
    ratio = times.ratio("own", "trainer")
    report("a loop of one's own over the trainer", ratio, 1.5, microseconds(times), at_most=True)


if __name__ == "__main__":
    run_named([over_rejax, over_sb3, sub_envs, own_loop], sys.argv[1:])
