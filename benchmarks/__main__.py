import argparse
import logging
import os
import platform
import tempfile
import time
import warnings
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch

SECTIONS = ("images", "pairs", "formats", "trainer", "features", "vqgan", "size")
ON_REQUEST = ("pack", "check", "remote")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--photos", type=Path, required=True, help="JPEG photos of about 1024 px")
    parser.add_argument("sections", nargs="*", help=f"default: {', '.join(SECTIONS)}")
    options = parser.parse_args()
    photos = sorted(
        p.resolve() for p in options.photos.glob("*") if p.suffix.lower() in (".jpg", ".jpeg")
    )
    known = (*SECTIONS, *ON_REQUEST)
    if not photos or set(options.sections) - set(known):
        parser.error(f"--photos must hold JPEG files, and sections be among {', '.join(known)}")

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "datasets", "webdataset", "litdata")
    )
    print(f"{platform.machine()}, {os.cpu_count()} cores; {libraries}; {len(photos)} photos")
    began, threads = time.perf_counter(), torch.get_num_threads()
    for name in options.sections or SECTIONS:
        torch.set_num_threads(threads)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.environ["T2I_CACHE_DIR"] = os.path.join(folder, "cache")
            import_module(f"benchmarks.{name}").run(photos[:64], Path(folder))
        print(f"\n{time.perf_counter() - began:.0f} seconds so far", flush=True)


if __name__ == "__main__":
    main()
