import argparse
import logging
import os
import platform
import tempfile
import time
import warnings
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

import torch

from benchmarks.measure import without_stderr

SECTIONS = ("images", "epochs", "decoding", "pairs", "trainer", "features", "vqgan", "size")
LIBRARIES = (
    *("torch", "pillow", "datasets", "webdataset", "litdata"),
    *("spdl-io", "nvidia-dali-cuda130", "datago"),
)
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
    versions = {each.name.replace("_", "-").lower(): each.version for each in distributions()}
    libraries = ", ".join(f"{name} {versions[name]}" for name in LIBRARIES if name in versions)
    print(f"{platform.machine()}, {os.cpu_count()} cores; {libraries}; {len(photos)} photos")
    began, threads = time.perf_counter(), torch.get_num_threads()
    for name in options.sections or SECTIONS:
        torch.set_num_threads(threads)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.environ["T2I_CACHE_DIR"] = os.path.join(folder, "cache")
            try:
                with without_stderr(Path(folder, "stderr")):
                    import_module(f"benchmarks.{name}").run(photos[:64], Path(folder))
            except ModuleNotFoundError as error:
                print(f"\nThe section {name} is left out, since {error.name} is not installed.")
        print(f"\n{time.perf_counter() - began:.0f} seconds so far", flush=True)


if __name__ == "__main__":
    main()
