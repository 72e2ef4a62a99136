"""Run a raylance command as a Ray job, show its log, and exit with the command's own code.

python scripts/cluster/submit.py http://127.0.0.1:8265 optimize s3://bucket/docs.lance

`ray job submit` exits with 1 for every failure and with 0 for a job that was stopped, and leaves
the job running when it is itself stopped. A scheduler is better served by this.

The cluster's token comes from RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token.
"""

import argparse
import asyncio
import contextlib
import shlex
import signal
import sys

from ray.job_submission import JobStatus, JobSubmissionClient

STOPPED = 128 + signal.SIGTERM
VARIABLES = {
    "RAY_COLOR_PREFIX": "0",
    # Ray's 3 s would kill a stopped job before its tasks have ended.
    "RAY_JOB_STOP_WAIT_TIME_S": "120",
}


async def follow(client, job):
    for stop in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop, client.stop_job, job)
    shown = 0
    async for text in client.tail_job_logs(job):
        print(text, end="", flush=True)
        shown += len(text)
    while not (info := client.get_job_info(job)).status.is_terminal():  # the log broke off
        await asyncio.sleep(1)
    with contextlib.suppress(RuntimeError):  # its node may be gone
        print(client.get_job_logs(job)[shown:], end="")  # an older Ray's tail lacks the last lines
    return info


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("address", help="of the cluster's dashboard")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what follows `raylance`")
    args = parser.parse_args()
    client = JobSubmissionClient(args.address)
    entrypoint = shlex.join(["exec", "raylance", *args.command])  # no shell takes its signals
    job = client.submit_job(entrypoint=entrypoint, runtime_env={"env_vars": VARIABLES})
    print(f"Ray job {job}", file=sys.stderr, flush=True)
    info = asyncio.run(follow(client, job))
    if info.status == JobStatus.STOPPED:
        return STOPPED
    if info.driver_exit_code is None:  # it never ran, or its node was lost
        return info.message
    return info.driver_exit_code if info.driver_exit_code >= 0 else 128 - info.driver_exit_code


if __name__ == "__main__":
    sys.exit(main())
