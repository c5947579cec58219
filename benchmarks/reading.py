"""Reading and packing beside the parser alone."""

import tempfile
from pathlib import Path

import ope_jax as ope
from benchmarks.tables import write_table
from benchmarks.timing import best, header, row
from ope_jax.logs.formats.database import Connection, literal

ROWS = 5_000_000
FORMS = {"in order": {}, "text labels": {"text": True}, "shuffled": {"shuffled": True}}

if __name__ == "__main__":
    header(f"{ROWS:,} rows", "DuckDB to NumPy, s", "`ope.read`, s", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("csv", "parquet"):
            for name, how in FORMS.items():
                path = write_table(Path(folder, f"{name}.{kind}"), ROWS, 2, **how)
                _, parser = best(
                    lambda path=path: Connection().execute(f"FROM {literal(str(path))}").fetchnumpy(), 2
                )
                _, ours = best(lambda path=path: ope.read(path).steps.rewards, 2)
                row(f"{kind}, {name}", parser, ours, f"{ours / parser:.1f}x")
