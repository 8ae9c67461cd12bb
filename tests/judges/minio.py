"""A real MinIO server on the loopback address, and the settings with which s3fs finds it."""

import contextlib
import os
import socket
import subprocess
import time

import httpx

SECRET = "a-secret-for-this-test"


@contextlib.contextmanager
def serving(folder):
    """Yields the variables for a client."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = ["minio", "server", "--quiet", "--certs-dir", folder / "certs", "--address", address, folder / "data"]
    with subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not _is_ready(address):
                assert server.poll() is None, "MinIO has stopped"
                time.sleep(0.1)
            yield {
                "AWS_ENDPOINT_URL": f"http://{address}",
                "AWS_ACCESS_KEY_ID": "tester",
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()


def _is_ready(address):
    try:
        return httpx.get(f"http://{address}/minio/health/cluster", trust_env=False).is_success
    except httpx.TransportError:
        return False
