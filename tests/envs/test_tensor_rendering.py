"""A tensor environment renders through its optional `render` method."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import call, small_recipe
from tensor_envs import Steps

import rl_toolkit as rl
from rl_toolkit.envs.factory import EnvFactory


class Drawn(Steps):
    render_fps = 4

    def render(self, t):
        return np.full((16, 24, 3), 80 * t, np.uint8)


Drawn.register("Drawn-v0")


@pytest.mark.parametrize("env", [Drawn, "Drawn-v0"])
def test_each_frame_shows_the_current_state(env):
    env = EnvFactory(env)(render_mode="rgb_array")
    env.reset(seed=0)
    first = env.render()
    env.step(0)
    assert (first.max(), env.render().min(), env.metadata["render_fps"]) == (0, 80, 4)


def test_a_vector_environment_gives_a_frame_for_each_sub_environment():
    envs = gym.make_vec("Drawn-v0", 2, render_mode="rgb_array")
    envs.reset(seed=0)
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    assert [x.max() for x in envs.render()] == [0, 80]


def test_eval_writes_a_video_and_opens_a_window(capsys):
    imageio = pytest.importorskip("imageio.v2")
    rl.run(small_recipe("Drawn-v0"), "run", episodes=1)
    command = "eval", "run", "--env", "Drawn-v0", "--episodes", 1
    call(capsys, *command, "--video", "clip.gif")
    assert [x[0, 0, 0] for x in imageio.mimread("clip.gif")] == [0, 80, 160]
    assert call(capsys, *command, "--render")["mean_return"] == 3


def test_what_cannot_be_rendered_says_why():
    class Grey(Steps):
        def render(self, t):
            return np.zeros((4, 4))

    with pytest.raises(rl.InputError, match="no `render` method"):
        EnvFactory(Steps)(render_mode="rgb_array")
    with pytest.raises(rl.InputError, match="not 'ansi'"):
        EnvFactory(Drawn)(render_mode="ansi")
    (env := EnvFactory(Grey)(render_mode="rgb_array")).reset()
    with pytest.raises(rl.EnvError, match=r"not float64 of shape \(4, 4\)"):
        env.render()
