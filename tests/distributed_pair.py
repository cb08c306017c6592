"""Two processes joined by jax.distributed on 127.0.0.1, which make whatever calls they are sent."""

import contextlib
import functools
import os
import pickle
import select
import socket
import subprocess
import sys
import time
import traceback
import warnings

LOOPBACK = "127.0.0.1"
_PATIENCE = 240


class Pair:
    def __init__(self, folder, heartbeat=3600):
        with socket.socket() as probe:
            probe.bind((LOOPBACK, 0))
            port = probe.getsockname()[1]
        # gRPC would send even local traffic to a proxy.
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
        self.logs = [folder / f"process-{rank}.log" for rank in (0, 1)]
        self.processes = []
        for rank, path in enumerate(self.logs):
            command = [sys.executable, __file__, *map(str, (rank, port, heartbeat))]
            with path.open("wb") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                self.processes.append(subprocess.Popen(command, env=env, **pipes))

    def send(self, rank, call):
        pickle.dump(call, self.processes[rank].stdin)
        self.processes[rank].stdin.flush()

    def answer(self, rank):
        """What the call returned or raised, or EOFError if the process has died."""
        assert select.select([self.processes[rank].stdout], [], [], _PATIENCE)[0], f"process {rank} hangs"
        try:
            return pickle.load(self.processes[rank].stdout)
        except EOFError as error:
            return error

    def outcomes(self, *calls):
        for rank in (0, 1):
            self.send(rank, calls[rank % len(calls)])
        return [self.answer(rank) for rank in (0, 1)]

    def results(self, *calls):
        for outcome in (outcomes := self.outcomes(*calls)):
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def alone(call):
    from structural import distributed

    with distributed.alone():
        return call()


def nodes_of(grow):
    return grow().trees.nodes


def add_up(value, pause=0):
    """The least that a fit of parts does."""
    from structural.distributed.calls import collective, total

    def add(data):
        time.sleep(pause)
        return total(data)

    return collective(parts=("data",))(add)(value)


def specified(model, part):
    """As far as a choice model's fit goes before it compiles anything."""
    from structural.choice.parts import joined
    from structural.distributed.calls import collective

    def specify(data):
        return model.specify(joined(data)[0])

    return collective(parts=("data",))(specify)(part)


def counting(name, call):
    """The result, and how many items each call of a module's `map_threads` was given in this process."""
    module, counts = sys.modules.get(name) or __import__(name, fromlist=["map_threads"]), []
    original = module.map_threads
    module.map_threads = lambda work, items, *rest: counts.append(list(items)) or original(work, items, *rest)
    try:
        return call(), counts
    finally:
        module.map_threads = original


def killed_in_stage(stage, call):
    """Saves at every turn, and dies once it has saved the beginning of that stage."""
    from structural.distributed import checkpoints
    from structural.inference import chains

    write = checkpoints._File.write
    checkpoints.SECONDS_BETWEEN_SAVES, checkpoints._LARGEST_SHARE_OF_TIME, chains._SECONDS_PER_TURN = 0, float("inf"), 0

    def write_and_die(self):
        write(self)
        if self.begun == stage:
            os.kill(os.getpid(), 9)

    checkpoints._File.write = write_and_die
    return call()


def serve(rank, port, heartbeat):
    import jax
    from jax._src.lib import _jax

    # JAX has no setting for the address of its CPU collectives, which is otherwise that of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    jax.distributed.initialize(
        f"{LOOPBACK}:{port}",
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=f"{LOOPBACK}:{port}",
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=heartbeat,
    )
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    while True:
        call = pickle.load(sys.stdin.buffer)
        try:
            outcome = call()
        except Exception as error:
            error.add_note(traceback.format_exc())
            outcome = error
        answers.write(pickle.dumps(outcome))
        answers.flush()


if __name__ == "__main__":
    try:
        serve(*map(int, sys.argv[1:]))
    except Exception:
        # JAX would keep the process alive for minutes, with the test waiting for its answer.
        traceback.print_exc()
        os._exit(1)
