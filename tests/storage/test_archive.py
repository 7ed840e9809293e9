import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent
from rl_toolkit.storage import archive

FILE = Path("file.safetensors")


def test_a_round_trip_keeps_strided_and_0d_arrays():
    document = {
        "a": [np.arange(6).reshape(2, 3).T, np.array(1.5), np.zeros((0, 2), bool)],
        "b": {"c": 2**100},
    }
    archive.write(FILE, "agent", document)
    np.testing.assert_equal(found := archive.read(FILE, "agent"), document)
    assert found["a"][1].shape == ()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permissions for groups")
def test_a_file_follows_the_umask():
    before = os.umask(0o027)
    archive.write(FILE, "agent", {"x": np.ones(1)})
    os.umask(before)
    assert FILE.stat().st_mode & 0o777 == 0o640


def test_every_flipped_bit_and_truncation_is_found():
    archive.write(FILE, "agent", {"x": np.arange(3.0), "gamma": 0.99})
    whole = FILE.read_bytes()
    flips = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in *flips, *(whole[:i] for i in range(0, len(whole), 7)):
        FILE.write_bytes(damaged)
        with pytest.raises(rl.FileError, match=FILE.name):
            archive.read(FILE, "agent")


def test_foreign_and_newer_files(monkeypatch):
    save_file({"x": np.ones(1)}, FILE)
    with pytest.raises(rl.FileError, match="did not write it"):
        rl.load(FILE)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 2)
        archive.write(FILE, "agent", {"x": np.ones(1)})
    with pytest.raises(rl.FileError, match=r"version 2.*Upgrade"):
        rl.load(FILE)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda saved: saved["config"].update(net_arch=[65_536] * 30),
        lambda saved: saved["spaces"][0].update(shape=[10**11]),
        lambda saved: saved["spaces"][1].update(sizes=[10**11]),
        lambda saved: saved["optimizer"].update(kind="os.system"),
    ],
)
def test_what_a_file_claims_is_checked(spoil):
    DQNAgent.for_env("CartPole-v1").save(FILE)
    spoil(saved := archive.read(FILE, "agent"))
    archive.write(FILE, "agent", saved)
    with pytest.raises(rl.FileError, match=FILE.name):
        rl.load(FILE)
