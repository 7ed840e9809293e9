"""Plans for every width of vector run on this processor, and compile for other systems."""

import functools
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import Mixed, trained
from operations import OPERATIONS, gradient_of, operands, scalar

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.agents.convolutions import RandomShift
from rl_toolkit.autodiff.functions import conv2d
from rl_toolkit.devices import cpu
from rl_toolkit.devices.llvm import engine, thread_pool
from rl_toolkit.devices.native.kernels import VectorUnit
from rl_toolkit.devices.native.lowering import lower
from rl_toolkit.program.cache import Cache

MACHINES = {
    "SSE": VectorUnit(16, 16),
    "NEON": VectorUnit(16, 32),
    "AVX2": VectorUnit(32, 16),
    "AVX-512": VectorUnit(64, 32),
}
LIBM = {"pow", "exp", "log", "sin", "cos", "fmod", "fma", "floor", "rint"}
LIBM |= {name + "f" for name in LIBM}
LIBC = {"memcpy", "memset", "memmove", "bzero"}
POSIX = {"pthread_create", "pthread_join", "sched_yield"}
KERNEL32 = {"CreateThread", "WaitForSingleObject", "CloseHandle", "SwitchToThread"}
TARGETS = {
    "macOS": (engine.Host("arm64-apple-darwin23", "apple-m1", "", MACHINES["NEON"]), POSIX),
    "Intel Mac": (engine.Host("x86_64-apple-darwin23", "haswell", "", MACHINES["AVX2"]), POSIX),
    "Windows": (engine.Host("x86_64-pc-windows-msvc", "haswell", "", MACHINES["AVX2"]), KERNEL32),
}


def compile_with(monkeypatch, compiler):
    monkeypatch.setattr(cpu, "executables", Cache(128))
    monkeypatch.setattr(cpu, "_compiler", lambda: compiler)


def everything(scale):
    results = []
    for function, shapes, _ in OPERATIONS.values():
        xs = [scale * x for x in operands(shapes, "float32")]
        results += function(*xs), gradient_of(scalar(function))(*xs)
    return results


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.slow
def test_plans_for_every_width(name, monkeypatch):
    target = engine.host()._replace(machine=MACHINES[name])
    compile_with(monkeypatch, functools.partial(engine.NativeCode, target=target))
    one = rl.tensor(1.0)
    for found, wanted in zip(rl.jit(everything)(one), everything(one), strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-4)
    a, b = operands([(70, 300), (300, 531)], "float32")
    np.testing.assert_allclose(
        rl.jit(lambda a, b: (a @ b + 1).relu())(a, b), (a @ b + 1).clip(0), atol=1e-3
    )


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.slow
def test_other_systems_have_every_symbol_that_our_programs_need(name, monkeypatch):
    engine.llvm.initialize_all_targets()
    engine.llvm.initialize_all_asmprinters()
    target, own = TARGETS[name]
    try:
        generator = engine._processor(target)
    except RuntimeError:
        pytest.skip("this llvmlite was built without that target")
    called = set()

    def compiler(task, threads):
        text = engine.text_of(task, threads, target)[0]
        assembly = generator.emit_assembly(engine._parsed(text, target))
        # Calls, and the addresses that large code models load for them.
        found = re.findall(r"\t(?:bl|callq|movabsq)\t\$?([A-Za-z_]\w*)\b(?!@)", assembly)
        found += re.findall(r"(\w+)@GOT", assembly)
        defined = re.findall(r"^(\w+):", assembly, re.MULTILINE)
        called.update(x.removeprefix("_") for x in set(found) - set(defined))
        return cpu._on_numpy(task, threads)

    compile_with(monkeypatch, compiler)
    monkeypatch.setattr(thread_pool, "_CYCLES_PER_SHARE", 100)
    config = DQNConfig(
        head="implicit", recurrent="gru", threads=2, normalize_obs=True, net_arch=(8,)
    )
    trained(Mixed, 56, DQNAgent.for_env(Mixed, config), prioritized=True, sequence_length=2)
    rl.jit(everything)(rl.tensor(1.0))
    assert own <= called <= own | LIBM | LIBC


def test_denormals_are_flushed_inside_a_call_alone():
    tiny = np.full(4, 1e-20, "float32")
    assert rl.jit(lambda x: x * x)(tiny).tolist() == [0] * 4
    assert (tiny * tiny).all()


def test_an_llvmlite_that_refuses_our_code_gets_one_notice():
    script = """
import llvmlite.binding as llvm, rl_toolkit as rl
def refuse(*_): raise RuntimeError("LLVM IR parsing error")
llvm.parse_assembly = refuse
print(rl.run("CartPole-v1", steps=520, episodes=1).trainer.step)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr.count("running on NumPy")) == ("520\n", 1)


@pytest.mark.parametrize("name", MACHINES)
def test_pooling_goes_along_rows_and_gathers_nothing(name, monkeypatch):
    target, texts = engine.host()._replace(machine=MACHINES[name]), []

    def compiler(task, threads):
        texts.append(engine.text_of(task, threads, target)[0])
        return cpu._on_numpy(task, threads)

    compile_with(monkeypatch, compiler)
    rl.jit(rl.nn.MaxPool2d(2))(*operands([(8, 8, 40, 40)], "float32"))
    assert len(texts) == 1 and "gather" not in texts[0]


def kernel_gradient(x, w):
    return gradient_of(lambda w: conv2d(x, w, (2, 2), (0, 0)).sum())(w)


@pytest.mark.parametrize(("n", "prefetches"), [(8, False), (130, True)])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x.T, lambda n: [(n, 1100)]),
        (lambda a, b: a.T @ b, lambda n: [(n, 1100), (n, 32)]),
        (kernel_gradient, lambda n: [(n, 3, 20, 20), (16, 3, 3, 3)]),
    ],
)
def test_only_large_operands_are_prefetched(function, shapes, n, prefetches):
    xs, compiled = [*map(rl.tensor, operands(shapes(n), "float32"))], rl.jit(function)
    text = engine.text_of(compiled.call_for(*xs).traced.task, 1, engine.host())[0]
    assert ("llvm.prefetch" in text) == prefetches
    np.testing.assert_allclose(compiled(*xs).numpy(), function(*xs).numpy(), rtol=1e-3, atol=1e-3)


def test_pixels_are_scaled_and_pooled_in_one_loop():
    pool = rl.jit(lambda pixels: rl.nn.AvgPool2d(2)(pixels.astype("float32") / 255))
    task = pool.call_for(np.zeros((2, 4, 84, 84), np.uint8)).traced.task
    assert len(lower(task, MACHINES["AVX2"])[0].launches) == 1


def test_pixels_are_shifted_as_bytes():
    layer = RandomShift(1)
    shift = rl.jit(lambda pixels: layer(pixels.astype("float32") / 255))
    task = shift.call_for(np.zeros((2, 4, 84, 84), np.uint8)).traced.task
    launches = lower(task, MACHINES["AVX2"])[0].launches
    moves = [(type(kernel).__name__, views[0].dtype) for kernel, views in launches]
    assert [x for x in moves if x[0] != "LoopKernel"][:3] == [
        ("MoveRows", np.uint8),
        ("Transposition", np.uint8),
        ("MoveRows", np.uint8),
    ]
