"""Measure how the CPU time and the peak memory of reading a prompt file grow at ten times the rows.

Each file is read in a fresh process, and its memory is counted above what the imports take. The text is random words,
which compress about as well as prose.
"""

import argparse
import csv
import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from benchmarks.isolated import in_fresh_process, peak_bytes, release_free_memory, reset_peak
from megatron_rl.trainer.data import DataConfig, PromptFile

LATIN, OTHER = "etaoinshrdlu", "数学问题答案ответé😀"
# Each file's letters, words in a prompt, and rows at the larger size.
FILES = {
    "short.csv": (LATIN, 4, 2_000_000),
    "long.csv": (LATIN, 200, 100_000),
    "non-ascii.csv": (OTHER, 2, 2_000_000),
    "short.tsv": (LATIN, 4, 2_000_000),
    "rows.jsonl": (LATIN, 40, 1_000_000),
    "rows.jsonl.zst": (LATIN, 40, 1_000_000),
    "rows.json": (LATIN, 40, 1_000_000),
    "rows.parquet": (LATIN, 40, 1_000_000),
}
MAX_GROWTH, MAX_TABLE_PEAK = 15.0, 3.0


def make_rows(letters: str, words: int, count: int) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    vocabulary = ["".join(generator.choices(letters, k=generator.randint(2, 8))) for _ in range(20_000)]
    for _ in range(count):
        yield {"prompt": " ".join(generator.choices(vocabulary, k=words)), "answer": str(generator.randrange(10**5))}


def write(path: Path, rows: Iterator[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["prompt", "answer"], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".json":
        path.write_text("[" + ",\n".join(map(json.dumps, rows)) + "]")
    else:
        with pyarrow.output_stream(path) as stream:  # it compresses by the suffix
            stream.write("\n".join(map(json.dumps, rows)).encode())


def read(path: Path, count: int) -> tuple[float, int]:
    """Return the CPU seconds and the peak bytes."""
    release_free_memory()
    reset_peak()
    before, started = peak_bytes(), time.process_time()
    data = PromptFile(DataConfig(path=path), reward="auto")
    assert len(data.rows) == count
    return time.process_time() - started, peak_bytes() - before


def measure(path: Path) -> bool:
    letters, words, most = FILES[path.name]
    results = []
    for count in (most // 10, most):
        write(path, make_rows(letters, words, count))
        seconds, peak = in_fresh_process(read, path, count)
        size = path.stat().st_size
        results.append((seconds, peak))
        print(
            f"{path.name:15} {count:9,} rows {size / 1e6:6.1f} MB  {seconds:5.2f} s  "
            f"peak {peak / 1e6:6.1f} MB, {peak / size:.2f} times the file",
            flush=True,
        )
    path.unlink()
    linear = all(large <= MAX_GROWTH * small for small, large in zip(*results, strict=True))
    return linear and (path.suffix not in (".csv", ".tsv") or peak <= MAX_TABLE_PEAK * size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=list(FILES), help=f"any of {', '.join(FILES)}")
    options = parser.parse_args()
    if unknown := set(options.files) - set(FILES):
        parser.error(f"there is no file {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as folder:
        if missed := [name for name in options.files if not measure(Path(folder, name))]:
            raise SystemExit(
                f"Grew over {MAX_GROWTH:g} times, or took over {MAX_TABLE_PEAK:g} times its size: {', '.join(missed)}."
            )


if __name__ == "__main__":
    main()
