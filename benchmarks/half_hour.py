"""Make full use of half an hour on a GPU: run the GPU tests, time every model, and train the default model on.

Each call runs one part of under ten minutes; repeat it until it says that it has finished. All that it needs to go on
is in FOLDER, so the next part may run on another machine. See docs/training.md.
"""

import argparse
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from offline import CHECKOUT, WHEELS, install

MODELS = ("default", "clear", "flowmodl", "cmag", "jssl")
FLOW_ENGINES = [sys.executable, "-c", "from flowinfer.export.engines_cli import main; main()"]
CHECK_LIMIT_S = 120
"""No check may take more of the training's time."""
MAX_FAILURES = 3


class Parts:
    """The work in a folder. ``state.json`` holds the time that earlier parts spent, and each check's exit status."""

    def __init__(self, options: argparse.Namespace, started: float) -> None:
        self.options, self.folder, self._started = options, options.folder, started
        self.folder.mkdir(parents=True, exist_ok=True)
        self._path = self.folder / "state.json"
        self.state = json.loads(self._path.read_text()) if self._path.exists() else {"spent_s": 0, "checks": {}}
        self._earlier_s = self.state["spent_s"]
        left_s = 60 * options.minutes - self._earlier_s
        # Equal parts, so that the last is not too short to be worth its start.
        parts_left = max(1, math.ceil(left_s / (60 * options.part_minutes)))
        self.end, self.later_s = started + left_s / parts_left, left_s - left_s / parts_left

    def say(self, line: str) -> None:
        print(line, flush=True)
        with (self.folder / "report.txt").open("a", encoding="utf-8") as report:
            print(line, file=report)

    def save(self) -> None:
        self.state["spent_s"] = self._earlier_s + time.time() - self._started
        self._path.with_suffix(".partial").write_text(json.dumps(self.state))
        self._path.with_suffix(".partial").replace(self._path)

    def run(self, command: list[object], limit_s: float, **environment: str) -> int | None:
        """Return the command's exit status, or None if it had to be stopped. Its output goes into the report."""
        with subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | environment,
        ) as process:
            # It reads a copy of the pipe, as closing the pipe would wait for it, and a stray child can keep it waiting.
            reader = threading.Thread(target=self._relay, args=[os.dup(process.stdout.fileno())], daemon=True)
            reader.start()
            try:
                return process.wait(limit_s)
            except subprocess.TimeoutExpired:
                self.say(f"stopped after {limit_s:.0f} s")
                return None
            finally:
                process.terminate()  # Training saves the step under way.
                try:
                    process.wait(15)
                except subprocess.TimeoutExpired:
                    process.kill()
                reader.join(2)
                self.save()

    def _relay(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as output:
            for line in output:
                self.say(line.rstrip())

    def check(self, title: str, command: list[object], limit_s: float = CHECK_LIMIT_S) -> None:
        """Run a command unless an earlier part has. One that fails does not cost the others their turn."""
        if title not in self.state["checks"]:
            self.say(f"== {title}")
            self.state["checks"][title] = self.run(command, limit_s)
            self.save()


def first_checks(parts: Parts) -> None:
    scan = "tiny" if parts.options.small else "papers"
    in_parallel = ["--numprocesses", 4] if find_spec("xdist") and not parts.options.small else []
    tests = CHECKOUT / "tests" / "runtime" / "engines" / "test_gpu.py"
    parts.check("GPU tests", [sys.executable, "-m", "pytest", tests, "-q", "-rfEs", "--tb=short", *in_parallel])
    checkpoints = [word for name in MODELS for word in ("--checkpoint", name)]
    parts.check("Times in PyTorch", [*FLOW_ENGINES, "--scan", scan, "--pytorch-only", *checkpoints])
    if find_spec("onnxruntime"):
        import onnxruntime

        # With the CPU's engine alone, the other models are not worth the GPU's time.
        has_provider = "CUDAExecutionProvider" in onnxruntime.get_available_providers() and not parts.options.small
        models = [word for name in (MODELS if has_provider else MODELS[:1]) for word in ("--model", name)]
        parts.check("Times of the engines", [*FLOW_ENGINES, "--scan", scan, *models])


def train(parts: Parts, checkpoint: Path, until: float, later_s: float) -> None:
    """Start again with smaller examples after a failure, which loses at most the steps since the last save."""
    options = parts.options
    for failures in range(MAX_FAILURES):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port]
        script = ["--nproc-per-node", options.processes, Path(__file__).with_name("timed_training.py"), checkpoint]
        flags = (["--small"] if options.small else []) + (["--after-failure"] if failures else [])
        command = [*torchrun, *script, "--until", until, "--later", later_s, *flags]
        parts.say("== Training")
        status = parts.run(command, max(0, until - time.time()) + 15, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
        shutil.rmtree(checkpoint.with_suffix(".logs"), ignore_errors=True)
        if not status:
            return
    sys.exit(f"training failed {MAX_FAILURES} times; see {parts.folder / 'report.txt'}")


def run_part(parts: Parts) -> None:
    import torch
    from timed_training import ship

    from flowinfer.train.checkpoints.checkpoint import load_checkpoint, save_checkpoint

    options, origin = parts.options, load_checkpoint("default")
    if not torch.cuda.is_available() and not options.small:
        sys.exit("PyTorch finds no GPU here; --small tries the command on a CPU")
    checkpoint, result = parts.folder / "training.pt", parts.folder / "default.pt"
    if not parts.state.get("is_trained"):
        first_checks(parts)
        if not checkpoint.exists():
            save_checkpoint(origin, checkpoint)
        scoring_s, starting_s = (0, 0) if options.small else (40, 25)
        is_last = not parts.later_s
        later_s = 0 if is_last else max(1, parts.later_s - scoring_s - starting_s)
        train(parts, checkpoint, parts.end - (scoring_s if is_last else 0), later_s)
        steps = ship(checkpoint, origin.recipe, result)
        parts.say(f"{result} has had {steps - origin.step} more steps; its recipe is {result.with_suffix('.toml')}")
        parts.state["is_trained"] = is_last
        parts.save()
    if not parts.state["is_trained"]:
        parts.say(f"Run the same command again: {parts.later_s / 60:.1f} minutes are left")
        return
    for scan in ["tiny"] if options.small else ["papers", "slice"]:
        both = ["--checkpoint", "default", "--checkpoint", result]
        parts.check(f"Before and after: {scan}", [*FLOW_ENGINES, "--scan", scan, "--pytorch-only", *both], 30)
    failed = [title for title, status in parts.state["checks"].items() if status != 0]
    parts.say(f"Finished. Failed or stopped: {'; '.join(failed)}" if failed else "Finished.")
    sys.exit(1 if failed else 0)


def main() -> None:
    started = time.time()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "folder", metavar="FOLDER", type=Path, nargs="?", default=Path("runs/half-hour"), help="The results."
    )
    parser.add_argument("--minutes", type=float, default=26, help="The time of all parts together.")
    parser.add_argument(
        "--part-minutes", type=float, default=9, help="The most for one part, which may overrun by 30 s."
    )
    parser.add_argument("--processes", type=int, default=4, help="Those that train, and the examples in a step.")
    parser.add_argument(
        "--wheels", type=Path, default=WHEELS, help="From offline.py. Without them, flowinfer must be installed."
    )
    parser.add_argument("--small", action="store_true", help="Tiny scans and examples, to try the command on a CPU.")
    options = parser.parse_args()
    if not (options.minutes > 0 and options.part_minutes > 0 and 1 <= options.processes <= 64):
        parser.error("the minutes must be above 0, and the processes from 1 to 64")
    with tempfile.TemporaryDirectory() as temporary:
        if options.wheels.is_dir():
            site = str(install(options.wheels, Path(temporary)))
            sys.path.insert(0, site)
            invalidate_caches()
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        if not find_spec("flowinfer"):
            sys.exit("flowinfer is not installed; on a machine with a network, first run benchmarks/offline.py")
        run_part(Parts(options, started))


if __name__ == "__main__":
    main()
