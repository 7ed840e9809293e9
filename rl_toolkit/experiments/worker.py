"""One run of a sweep, in a process of this machine or on a Dask worker."""

import _thread
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path

from threadpoolctl import threadpool_limits

from rl_toolkit.errors import ToolkitError
from rl_toolkit.recipes.recipe import Recipe
from rl_toolkit.storage.archive import Document
from rl_toolkit.workflows.request import make_request
from rl_toolkit.workflows.run import Options, perform, score_of

Job = Document
ATTEMPTS = 3
_INTERRUPTED = 128 + signal.SIGINT


def work(job: Job) -> Document:
    """Start or resume a run. Return its score, or its error."""
    sys.path += [entry for entry in job["path"] if entry not in sys.path]
    try:
        request = make_request(Recipe(**job["recipe"]), {}, resumed=Path(job["out"]))
        options = Options(out=job["out"], resume=True, episodes=job["episodes"])
        with threadpool_limits(request.recipe.threads, "blas"):  # While scoring, too.
            result = perform(request, options)
    except Exception as error:
        return {"error": str(error) if isinstance(error, ToolkitError) else traceback.format_exc()}
    if not result.trainer.finished:
        return {"error": "Its time budget ran out."}
    return {"score": score_of(result)}


class LocalWorkers(ThreadPoolExecutor):
    """Runs each job in its own process, so that one that dies takes no other with it.

    Unlike the processes of `multiprocessing`, these never import the user's script again.
    """

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._running: set[subprocess.Popen[str]] = set()
        self._guard, self._closing = threading.Lock(), False

    def work(self, job: Job) -> Document:
        for _ in range(ATTEMPTS):
            with self._guard:
                if self._closing:
                    break
                command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
                process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
                self._running.add(process)
            output = _result_of(process, job)
            with self._guard:
                self._running.discard(process)
            if process.returncode == 0 and output:
                return dict(json.loads(output.splitlines()[-1]))
        return {"error": f"Its process died {ATTEMPTS} times."}

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._guard:
            self._closing = True
            for process in self._running:
                _hang_up(process)
        super().shutdown(wait, cancel_futures=True)


def _result_of(process: "subprocess.Popen[str]", job: Job) -> str:
    assert process.stdin and process.stdout
    with suppress(OSError, ValueError):  # It may have died, or been told to stop.
        print(json.dumps(job), file=process.stdin, flush=True)
    with process.stdout as lines:
        output = lines.read()
    _hang_up(process)
    process.wait()
    return output


def _hang_up(process: "subprocess.Popen[str]") -> None:
    """Close a worker's input, so that it saves and ends. On Windows, `terminate` would not wait."""
    assert process.stdin
    with suppress(OSError):
        process.stdin.close()


def _receive_job() -> Job:
    """Read the job from standard input, and treat the later closing of that input as SIGTERM."""
    if not (line := sys.stdin.readline()):
        raise KeyboardInterrupt
    pipe = os.dup(0)
    # On Windows, a library that is being loaded would wait for any read of standard input.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        os.read(pipe, 1)
        _thread.interrupt_main(signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=listen, daemon=True).start()
    return dict(json.loads(line))


if __name__ == "__main__":
    try:
        with redirect_stdout(sys.stderr):
            outcome = work(_receive_job())
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    print("\n" + json.dumps(outcome))
