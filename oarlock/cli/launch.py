"""`oarlock launch`: one script in several processes, on one machine or on each of several."""

import argparse
import sys

from oarlock.base.checks import whole_number
from oarlock.base.errors import ArgumentError
from oarlock.base.files import as_path, file_errors
from oarlock.base.posix import require_posix_signals
from oarlock.distributed import addresses
from oarlock.distributed.membership import LOOPBACK, Membership, parse_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", "--processes", type=int, default=1, metavar="N", help="how many on this machine"
    )
    parser.add_argument("--nodes", type=int, default=1, metavar="N", help="how many machines")
    parser.add_argument("--node-rank", type=int, metavar="N", help="this machine's number, from 0")
    parser.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="machine 0's address and a free port on it, where anyone who connects is trusted",
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="the Python script, and then its arguments"
    )


def run(options: argparse.Namespace) -> int:
    require_posix_signals("oarlock launch", "Run the script in one process, or under WSL.")
    # It names signals that only those systems have.
    from oarlock.distributed.launcher import launch

    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        raise ArgumentError("Name the script to run, as in: oarlock launch -n 2 train.py")
    if not options.module:
        with file_errors("run", command[0]):
            as_path(command[0]).stat()
    ended = launch(_members(options), ["-m"] * options.module + command)
    if ended is None:
        return 0
    rank, failure = ended
    print(f"oarlock: process {rank} {failure.text}", file=sys.stderr)
    return failure.status


def _members(options: argparse.Namespace) -> list[Membership]:
    count, nodes = whole_number("-n", options.processes), whole_number("--nodes", options.nodes)
    if nodes > 1 and None in (options.coordinator, options.node_rank):
        raise ArgumentError(
            "With --nodes, every machine needs the same --coordinator HOST:PORT, and a "
            f"--node-rank of its own from 0 to {nodes - 1}."
        )
    node = whole_number("--node-rank", options.node_rank or 0, least=0, most=nodes - 1)
    if options.coordinator is None:
        host, port = LOOPBACK, addresses.free_port()
    else:
        name, port = parse_address(options.coordinator, "--coordinator")
        host = addresses.resolve(name)
        if node == 0:
            addresses.check_can_listen(host, port)
    return [
        Membership(host, port, node * count + at, nodes * count, at, count) for at in range(count)
    ]
