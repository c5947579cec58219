"""Log files of any size, written by DuckDB so that this process stays small."""

import duckdb


def write_table(path, steps, candidates, horizon=20):
    """Episodes of `horizon` steps with two actions, in the format that the path's ending names."""
    columns = ", ".join(
        f"(0.5 + {0.05 * (k + 1) / candidates} * (2 * action - 1))::FLOAT AS prob_c{k}"
        for k in range(candidates)
    )
    with duckdb.connect(config={"memory_limit": "400MB"}) as database:
        database.execute("SET enable_progress_bar = false")
        database.execute(
            f"""COPY (SELECT i // {horizon} AS episode, i % {horizon} AS step, (hash(i) % 2)::INT AS action,
                (action + (hash(-i - 1) % 1000) / 500)::FLOAT AS reward, 0.5::FLOAT AS behavior_prob, {columns}
                FROM range({steps}) AS rows(i)) TO '{path}'"""
        )
    return path
