"""Kill each kind of process at each phase of each job, and judge the table with stock pylance.

A job outlives its workers, actors and nodes by itself. After its driver, the call is repeated.
"""

import argparse
import contextlib
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
import bench.harness  # first: it confines Ray, and puts tests/support on the path
import judges
import others
import processes

VICTIMS = ["worker", "committer", "coordinator", "node", "driver", "ctrl-c"]


@contextlib.contextmanager
def striker(victim):
    """Yield a call that runs a job on a table, and strikes at a phase."""
    if victim == "node":
        with processes.two_nodes() as replace_node:
            yield partial(kill_within, replace_node)
    elif victim in ("driver", "ctrl-c"):
        yield partial(kill_driver, signal.SIGKILL if victim == "driver" else signal.SIGINT)
    else:
        import ray

        bench.harness.start_ray(num_cpus=2, object_store_memory=200 << 20, log_to_driver=False)
        try:
            bench.harness.warm_up(
                partial(others.recluster, engine="ray")
            )  # so that there are workers to kill
            yield partial(kill_within, partial(processes.kill, victim))
        finally:
            ray.shutdown()


def kill_within(kill, job, dataset, phase):
    kills = {phase: kill}
    assert processes.run(job, dataset, "ray", on_progress=processes.once_at(kills)).ok
    assert not kills, "the job did not reach the phase"


def kill_driver(signal_number, job, dataset, phase):
    with processes.driver(job, dataset.uri, "ray", phase) as process:
        process.send_signal(signal_number)
        assert process.wait() != 0
    judges.assert_right(dataset)
    assert processes.run(job, dataset, "local").ok


def outcome(strike, job, phase):
    with tempfile.TemporaryDirectory() as folder:
        dataset = others.build(folder)
        try:
            strike(job, dataset, phase)
            judges.assert_right_since(dataset)
            judges.assert_finished(dataset, orphans=True)
        except Exception as error:
            return f"FAILED: {error!r}"
        return f"right, {len(judges.leftovers(dataset))} unused file(s)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--victims", nargs="+", choices=VICTIMS, default=VICTIMS)
    parser.add_argument("--phases", nargs="+", default=processes.PHASES["recluster"])
    arguments, rows = parser.parse_args(), []
    for victim in arguments.victims:
        with striker(victim) as strike:
            for job, phases in processes.PHASES.items():
                for phase in filter(arguments.phases.__contains__, phases):
                    rows.append([victim, job, phase, outcome(strike, job, phase)])
                    print(*rows[-1], file=sys.stderr)
    bench.harness.print_table("Kills", ["victim", "job", "phase", "table afterwards"], rows)
    return any(row[-1].startswith("FAILED") for row in rows)


if __name__ == "__main__":
    sys.exit(main())
