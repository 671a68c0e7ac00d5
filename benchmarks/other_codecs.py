"""Times zipnn and zstd on one thread, on a file of float32 and on the same values as bfloat16."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import zstandard

FRAME = 128 << 10  # goccl's codec sees no more at once.


def best_of(action: Callable[[Any], Any], make_input: Callable[[], Any]) -> tuple[float, Any]:
    times = []
    for _ in range(5):
        given = make_input()
        start = time.perf_counter()
        result = action(given)
        times.append(time.perf_counter() - start)
    return min(times), result


def each(action: Callable[[Any], Any], parts: list[Any]) -> list[Any]:
    return [action(part) for part in parts]


def report(name: str, parts: list[bytes], encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
    size = sum(map(len, parts))
    encoding, encoded = best_of(partial(each, encode), lambda: each(bytearray, parts))  # zipnn changes its input.
    decoding, decoded = best_of(partial(each, decode), lambda: each(bytes, encoded))
    assert each(bytes, decoded) == parts
    speeds = f"encodes {size / encoding / 1e6:6.0f} MB/s, decodes {size / decoding / 1e6:6.0f} MB/s"
    print(f"{name:32}{sum(map(len, encoded)) / size:.4f} of the size, {speeds}")


def main() -> None:
    vars(torch.jit).setdefault("script", lambda f: f)  # zipnn needs it to load, though not for bytes.
    from zipnn import ZipNN

    values = torch.frombuffer(bytearray(Path(sys.argv[1]).read_bytes()), dtype=torch.float32)
    for kind in ("bfloat16", "float32"):
        data = values.to(getattr(torch, kind)).view(torch.uint8).numpy().tobytes()
        frames = [data[at : at + FRAME] for at in range(0, len(data), FRAME)]
        zipnn = ZipNN(input_format="byte", bytearray_dtype=kind, threads=1)
        report(f"{kind}, zipnn", frames, zipnn.compress, zipnn.decompress)
        report(f"{kind}, zipnn, all at once", [data], zipnn.compress, zipnn.decompress)
        report(
            f"{kind}, zstd -1", frames, zstandard.ZstdCompressor(1).compress, zstandard.ZstdDecompressor().decompress
        )


if __name__ == "__main__":
    main()
