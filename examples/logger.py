"""Send a run's settings and metrics to an experiment tracker. This one prints them as JSON.

MLflow and Weights & Biases need no code: use the setting `track`.
"""

import json
from dataclasses import asdict

import rl_toolkit as rl


class Logger(rl.Callback):
    def __init__(self, log_settings, log_metrics):
        self.log_settings, self.log_metrics = log_settings, log_metrics

    def on_start(self, trainer):
        self.log_settings(asdict(trainer.agent.config) | asdict(trainer.config))

    def on_step(self, trainer, transition):
        trainer.log("pole_angle", abs(transition.obs[2]))  # Its mean joins the next row.

    def on_log(self, trainer, row):
        self.log_metrics(row, step=row["step"])


def show(values, step=None):
    print(json.dumps(values))


rl.run("CartPole-v1", steps=5000, callbacks=[Logger(show, show)], episodes=10)
