"""Builds the C library into a cache, and makes the environment in which Python and its children use the simulator."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
LIBRARY = "libcuda.so.1"


class CannotBuild(Exception):
    """This machine lacks something that the simulator needs. The message says what."""


def is_active():
    return "SIM_CACHE" in os.environ


def environment():
    cache = _cache()
    return os.environ | {
        "SIM_CACHE": str(cache),
        "LD_PRELOAD": _in_front(cache / LIBRARY, "LD_PRELOAD"),
        "PYTHONPATH": _in_front(cache, "PYTHONPATH"),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        "TORCH_DISABLE_NATIVE_JIT": "1",  # or torch would replace some kernels by Triton's
    }


def _in_front(path, variable):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def _cache():
    root = Path(tempfile.gettempdir()) / f"simulated_gpu-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise CannotBuild(f"{root} belongs to another user, so set TMPDIR to another folder")
    digest = hashlib.sha256(f"{PACKAGE} {sys.prefix}".encode())
    for source in sorted(PACKAGE.glob("native/*")):
        digest.update(source.read_bytes())
    cache = root / digest.hexdigest()[:16]
    if not cache.exists():
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            built = Path(scratch) / "built"
            _build(built)
            try:
                built.rename(cache)
            except OSError:
                if not cache.exists():  # or else another process was faster
                    raise
    return cache


def _build(folder):
    folder.mkdir()
    flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *(f"-I{each}" for each in _headers())]
    sources = sorted(PACKAGE.glob("native/*.c"))
    compiler = os.environ.get("CC", "gcc")
    if not shutil.which(compiler):
        raise CannotBuild(f"it needs the C compiler {compiler}")
    done = subprocess.run([compiler, *flags, *sources, "-o", folder / LIBRARY], capture_output=True, text=True)
    if done.returncode:
        raise CannotBuild(f"{compiler} failed: {done.stderr.strip()}")

    # `import torch` ends by calling the entry points of this group, so a child process gets the kernels too.
    (folder / "simulated_gpu").symlink_to(PACKAGE)
    record = folder / "simulated_gpu-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated_gpu\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[torch.backends]\nsimulated_gpu = simulated_gpu.install:install\n")


def _headers():
    """CUDA's headers come with torch's wheels, apart from the compiler's own, which Triton's wheel has."""
    for site in map(Path, sys.path):
        if (site / "nvidia/cu13/include").is_dir():
            return [site / "nvidia/cu13/include", site / "triton/backends/nvidia/include"]
    raise CannotBuild("it needs a build of torch for CUDA 13, such as PyPI's for Linux")
