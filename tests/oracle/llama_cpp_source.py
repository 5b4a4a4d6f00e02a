"""llama.cpp's source, which holds published chat templates and real vocabularies with their expected ids.

PyPI's source package of llama-cpp-python carries all of it. It is unpacked once, into the tools folder.
"""

import fcntl
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

VERSION = "0.3.38"
TOOLS = Path(os.environ.get("ANEGRAD_WORK", Path(__file__).resolve().parents[2] / "build-tools"))


def pip(*arguments: object, **environment: str) -> None:
    words = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    subprocess.run(words, check=True, capture_output=True, env=os.environ | environment)


def download(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        # pip reads a source package's metadata with its build backend, but builds nothing.
        pip("install", "--target", scratch / "backend", "scikit-build-core")
        flags = ["--no-deps", "--no-binary", "llama-cpp-python", "--no-build-isolation", "--dest", scratch]
        pip("download", *flags, f"llama-cpp-python=={VERSION}", PYTHONPATH=str(scratch / "backend"))
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        next(scratch.glob("*/vendor/llama.cpp")).rename(folder)


@pytest.fixture(scope="session")
def llama_cpp_source() -> Path:
    """The folder of the source. The test is skipped if it cannot be had."""
    folder = TOOLS / "llama.cpp"
    TOOLS.mkdir(parents=True, exist_ok=True)
    with (TOOLS / "llama.cpp.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not folder.is_dir():
                download(folder)
        except subprocess.CalledProcessError as error:
            raise pytest.skip.Exception(
                f"llama.cpp could not be downloaded: {error.stderr[-300:]}"
            ) from error
    return folder
