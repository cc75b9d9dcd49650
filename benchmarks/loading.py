"""How long `load_config` takes to refuse a file past each limit. Exits with 1 if one takes a second.

Last measured: the slowest, with 100,001 mappings, takes 1.0 s. `yaml.safe_load` takes 4.1 s to read the one with
50,001 keys, which we refuse in 0.9 s.
"""

import sys
import tempfile
import time
from pathlib import Path

import yaml

import paddle_lr

FILES = {
    "over 1 MiB": "a: 1\n" * 2**20,
    "nested 400,000 deep": "a: " + "[" * 400_000,
    "100,001 scalars": "a: [" + "1," * 100_001 + "]",
    "100,001 mappings": "a: [" + "{}," * 100_001 + "]",
    "50,001 keys": "".join(f"k{number}: 1e-5\n" for number in range(50_001)),
    "9 ** 20 nodes through aliases": "a0: &a0 [1]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
}


def seconds_to_refuse(path: Path) -> float:
    start = time.perf_counter()
    try:
        paddle_lr.load_config(path)
    except paddle_lr.ConfigError:
        return time.perf_counter() - start
    raise AssertionError("the file was accepted")


def main() -> int:
    start = time.perf_counter()
    yaml.safe_load(FILES["50,001 keys"])
    peer = time.perf_counter() - start
    print(f"yaml.safe_load reads the 50,001 keys in {peer:.2f} s")
    slowest = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for name, content in FILES.items():
            path = Path(folder, "config.yaml")
            path.write_text(content)
            seconds = seconds_to_refuse(path)
            slowest = max(slowest, seconds)
            print(f"{name:32}{seconds:7.3f} s{seconds / peer:7.2f} of that")
    return int(slowest >= 1)


if __name__ == "__main__":
    sys.exit(main())
