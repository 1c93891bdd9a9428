"""Hands programs to worker processes, watches them, and adds up what they report."""

import collections
import dataclasses
import json
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.helpers import ROOT

WORKER = [sys.executable, "-m", "tests.fuzz.worker"]


@dataclasses.dataclass
class Tally:
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    targets: set = dataclasses.field(default_factory=set)
    kernels: dict = dataclasses.field(default_factory=dict)  # the first program to launch each
    failures: list = dataclasses.field(default_factory=list)

    def add(self, task, news):
        self.counts.update(news["counts"])
        if self.counts["programs"] % 20 == 0:
            print(", ".join(f"{n:,} {name}" for name, n in self.counts.items()), flush=True)
        self.targets.update(news["targets"])
        for name, was_launched in news["kernels"].items():
            if not self.kernels.get(name):
                self.kernels[name] = task["name"] if was_launched else None

    def fail(self, what):
        self.failures.append(what)
        print(f"FAILED {what}\n", flush=True)


class _Worker:
    def __init__(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
        self.lines = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for line in self.process.stdout:
            self.lines.put(json.loads(line))
        self.lines.put({"error": f"the process ended with status {self.process.wait()}"})

    def perform(self, task, patience):
        """The last news, with what the worker was doing."""
        news = {"doing": "starting"}
        print(json.dumps(task), file=self.process.stdin, flush=True)
        while not news.keys() & {"counts", "error"}:
            try:
                news |= self.lines.get(timeout=patience)
            except queue.Empty:
                self.process.kill()
                news["error"] = f"it hung for {patience} seconds"
        return news

    def stop(self):
        self.process.stdin.close()
        return self.process.wait()


def run(tasks, jobs, patience, command=WORKER):
    """Works through an iterator of `worker.run`'s arguments."""
    tally, lock = Tally(), threading.Lock()

    def take():
        with lock:
            return next(tasks, None)

    def serve(_):
        worker = None
        for task in iter(take, None):
            worker = worker or _Worker(command)
            news = worker.perform(task, patience)
            if "error" in news:
                worker.stop()
                worker, name = None, task["name"]
                again = f'To repeat it: make fuzz ARGS="{name}"'
                tally.fail(f"{name}, {news['doing']}\n{news['error']}\n{again}")
                continue
            with lock:
                tally.add(task, news)
        if worker and (status := worker.stop()):
            tally.fail(f"a worker ended with status {status}")

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(serve, range(jobs)))
    return tally
