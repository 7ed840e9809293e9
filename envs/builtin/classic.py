"""Four classic control tasks as tensor environments, with Gymnasium's dynamics in float64."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from rl_toolkit.autodiff.creation import zeros
from rl_toolkit.autodiff.functions import stack
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.envs.tensor.base import TensorEnv
from rl_toolkit.program.ir import FLOAT32, FLOAT64

__followed__ = True  # Compiled calls follow these classes' attributes, as they do a user's.
Coordinates = tuple[Tensor, ...]


def _around_zero(*highs: float) -> Box:
    return Box(-np.array(highs, FLOAT32), np.array(highs, FLOAT32))


def _four_within(size: float, n: int, random: RandomStream) -> Coordinates:
    return tuple((size * (2 * random.uniform((n, 4), FLOAT64) - 1)).T)


class CartPole(TensorEnv):
    """Cart-pole balancing (Barto, Sutton and Anderson, 1983), by Euler's method, frictionless."""

    max_episode_steps = 500
    gravity, masscart, masspole, force_mag, tau = 9.8, 1.0, 0.1, 10.0, 0.02
    length = 0.5  # From the hinge to the middle of the pole.
    x_threshold, theta_threshold_radians = 2.4, math.radians(12)

    def __init__(self) -> None:
        edge, tilt = 2 * self.x_threshold, 2 * self.theta_threshold_radians
        self.observation_space = _around_zero(edge, math.inf, tilt, math.inf)
        self.action_space = Discrete(2)

    def start(self, n: int, random: RandomStream) -> Coordinates:
        return _four_within(0.05, n, random)

    def step(
        self, state: Coordinates, action: Tensor, random: RandomStream
    ) -> tuple[Coordinates, float, Tensor]:
        place, speed, angle, spin = state
        sin, cos, mass = angle.sin(), angle.cos(), self.masscart + self.masspole
        force = self.force_mag * (2 * action.astype(FLOAT64) - 1)
        moment = self.masspole * self.length
        push = (force + moment * spin**2 * sin) / mass
        inertia = self.length * (4 / 3 - self.masspole * cos**2 / mass)
        turning = (self.gravity * sin - cos * push) / inertia
        rates = speed, push - moment * turning * cos / mass, spin, turning
        place, speed, angle, spin = (x + self.tau * r for x, r in zip(state, rates, strict=True))
        fallen = (abs(place) > self.x_threshold) | (abs(angle) > self.theta_threshold_radians)
        return (place, speed, angle, spin), 1.0, fallen

    def observe(self, state: Coordinates) -> Tensor:
        return stack(state, 1)


class MountainCar(TensorEnv):
    """The mountain car task (Moore, 1990)."""

    max_episode_steps = 200
    force, gravity, max_speed = 0.001, 0.0025, 0.07
    min_position, max_position, goal_position = -1.2, 0.6, 0.5

    def __init__(self, goal_velocity: float = 0) -> None:
        low, high = (self.min_position, -self.max_speed), (self.max_position, self.max_speed)
        self.observation_space = Box(np.array(low, FLOAT32), np.array(high, FLOAT32))
        self.action_space, self.goal_velocity = Discrete(3), goal_velocity

    def start(self, n: int, random: RandomStream) -> Coordinates:
        return 0.2 * random.uniform(n, FLOAT64) - 0.6, zeros(n, FLOAT64)

    def step(
        self, state: Coordinates, action: Tensor, random: RandomStream
    ) -> tuple[Coordinates, float, Tensor]:
        place, speed = state
        pull = self.force * (action.astype(FLOAT64) - 1) - self.gravity * (3 * place).cos()
        speed = (speed + pull).clip(-self.max_speed, self.max_speed)
        place = (place + speed).clip(self.min_position, self.max_position)
        speed = where((place == self.min_position) & (speed < 0), 0, speed)
        return (place, speed), -1.0, (place >= self.goal_position) & (speed >= self.goal_velocity)

    def observe(self, state: Coordinates) -> Tensor:
        return stack(state, 1)


class Acrobot(TensorEnv):
    """The acrobot task in Sutton and Barto's form, with one Runge-Kutta step per action.

    Both links have length, mass and moment of inertia 1, with their mass at their middle.
    """

    max_episode_steps = 500
    gravity, dt = 9.8, 0.2
    max_spins = 4 * math.pi, 9 * math.pi

    def __init__(self) -> None:
        self.observation_space = _around_zero(1, 1, 1, 1, *self.max_spins)
        self.action_space = Discrete(3)

    def start(self, n: int, random: RandomStream) -> Coordinates:
        return _four_within(0.1, n, random)

    def _rates(self, state: Coordinates, torque: Tensor) -> Coordinates:
        shoulder, elbow, shoulder_spin, elbow_spin = state
        sin, cos = elbow.sin(), elbow.cos()
        whole, shared, forearm = 3.5 + cos, 1.25 + cos / 2, 1.25  # The matrix of inertia.
        on_elbow = self.gravity / 2 * (shoulder + elbow).sin()
        on_shoulder = on_elbow + 1.5 * self.gravity * shoulder.sin()
        on_shoulder -= sin * elbow_spin * (elbow_spin / 2 + shoulder_spin)
        net = torque + shared / whole * on_shoulder - sin * shoulder_spin**2 / 2 - on_elbow
        bending = net / (forearm - shared**2 / whole)
        return shoulder_spin, elbow_spin, -(shared * bending + on_shoulder) / whole, bending

    def step(
        self, state: Coordinates, action: Tensor, random: RandomStream
    ) -> tuple[Coordinates, Tensor, Tensor]:
        def ahead(rates: Coordinates, share: float) -> Coordinates:
            return tuple(x + share * self.dt * r for x, r in zip(state, rates, strict=True))

        torque = action.astype(FLOAT64) - 1
        slopes = [self._rates(state, torque)]
        for share in 0.5, 0.5, 1.0:
            slopes.append(self._rates(ahead(slopes[-1], share), torque))
        new = ahead(tuple(a + 2 * (b + c) + d for a, b, c, d in zip(*slopes, strict=True)), 1 / 6)
        shoulder, elbow = (x - math.tau * (x / math.tau + 0.5).floor() for x in new[:2])
        spins = (x.clip(-most, most) for x, most in zip(new[2:], self.max_spins, strict=True))
        is_up = -shoulder.cos() - (shoulder + elbow).cos() > 1
        return (shoulder, elbow, *spins), where(is_up, 0.0, -1.0), is_up

    def observe(self, state: Coordinates) -> Tensor:
        shoulder, elbow, *spins = state
        return stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins], 1)


class Pendulum(TensorEnv):
    """Swing a rod up and hold it there, with a continuous torque that is too weak to lift it."""

    max_episode_steps = 200
    max_speed, max_torque, dt, m, length = 8.0, 2.0, 0.05, 1.0, 1.0

    def __init__(self, g: float = 10.0) -> None:
        self.observation_space = _around_zero(1, 1, self.max_speed)
        self.action_space, self.g = _around_zero(self.max_torque), g

    def start(self, n: int, random: RandomStream) -> Coordinates:
        angle, spin = (2 * random.uniform((n, 2), FLOAT64) - 1).T
        return math.pi * angle, spin

    def step(
        self, state: Coordinates, action: Tensor, random: RandomStream
    ) -> tuple[Coordinates, Tensor, bool]:
        angle, spin = state
        torque = action[:, 0].astype(FLOAT64).clip(-self.max_torque, self.max_torque)
        from_upright = angle - math.tau * (angle / math.tau + 0.5).floor()
        cost = from_upright**2 + 0.1 * spin**2 + 0.001 * torque**2
        turning = 1.5 * self.g / self.length * angle.sin() + 3 / (self.m * self.length**2) * torque
        spin = (spin + self.dt * turning).clip(-self.max_speed, self.max_speed)
        return (angle + self.dt * spin, spin), -cost, False

    def observe(self, state: Coordinates) -> Tensor:
        angle, spin = state
        return stack([angle.cos(), angle.sin(), spin], 1)
