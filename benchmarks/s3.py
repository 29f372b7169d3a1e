"""A real S3 server on loopback, for the tests and benchmarks of runs on an object store.

It is SeaweedFS: `weed` on the PATH, or else what this puts into the checkout:

    micromamba create -y -p .seaweedfs -c conda-forge seaweedfs
"""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

_HOST, _BUCKET, _KEY, _SECRET = "127.0.0.1", "runs", "dummy", "dummy-secret"
_PARTS = ("master", "volume", "filer", "s3")
_START_SECONDS = 120


@dataclass(frozen=True)
class Server:
    """A running server, with one empty bucket at `url`."""

    endpoint: str
    url: str = f"s3://{_BUCKET}"

    @property
    def options(self) -> dict[str, str]:
        """For `fsspec.filesystem("s3", ...)`, or for `fsspec.config.conf["s3"]`."""
        return {"endpoint_url": self.endpoint, "key": _KEY, "secret": _SECRET}

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which a new process takes `s3://` for this server, and no other."""
        return {
            **{f"FSSPEC_S3_{name.upper()}": value for name, value in self.options.items()},
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": _HOST,
            "no_proxy": _HOST,
        }


def missing() -> str | None:
    """Why no server can be used here, if none can."""
    if _program() is None:
        return "SeaweedFS is not installed: see benchmarks/s3.py"
    return None if find_spec("s3fs") else "s3fs is not installed"


@contextmanager
def server() -> Iterator[Server]:
    """Start a server in a temporary folder, and end it after the block."""
    with tempfile.TemporaryDirectory(prefix="s3-") as name:
        folder, ports = Path(name), _free_ports(2 * len(_PARTS))
        keys = [{"accessKey": _KEY, "secretKey": _SECRET}]
        user = {"name": _KEY, "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = {
            "dir": folder,
            "ip": _HOST,
            "ip.bind": _HOST,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        for part in _PARTS:
            flags[f"{part}.port"], flags[f"{part}.port.grpc"] = ports.pop(), ports.pop()
        command = [str(_program()), "server", *(f"-{k}={value}" for k, value in flags.items())]
        log = folder / "log.txt"
        with (
            log.open("wb") as output,
            subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process,
        ):
            try:
                started = Server(f"http://{_HOST}:{flags['s3.port']}")
                _make_bucket(started, process, log)
                yield started
            finally:
                process.kill()
                # No flag moves these into the folder.
                for part in _PARTS:
                    port = flags[f"{part}.port.grpc"]
                    Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


def _program() -> str | None:
    own = Path(__file__).resolve().parents[1] / ".seaweedfs" / "bin"
    return shutil.which("weed", path=os.pathsep.join([*os.get_exec_path(), str(own)]))


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _make_bucket(started: Server, process: subprocess.Popen[bytes], log: Path) -> None:
    """The server answers before it can store, so this waits until a file has been stored."""
    import botocore.config
    import botocore.exceptions
    import botocore.session

    client = botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=started.endpoint,
        aws_access_key_id=_KEY,
        aws_secret_access_key=_SECRET,
        config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
    )
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=_BUCKET)
            client.put_object(Bucket=_BUCKET, Key="ready", Body=b"ready" * 1000)
            client.delete_object(Bucket=_BUCKET, Key="ready")
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            time.sleep(0.2)
        else:
            client.close()
            return
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text(errors='replace')[-2000:]}")
