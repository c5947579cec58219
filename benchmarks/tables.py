"""Log files of any size, in the format that the path's ending names."""

import duckdb


def write_table(path, rows, candidates, horizon=20, shuffled=False, text=False):
    """Episodes of `horizon` steps with four actions, and candidates near the uniform logging policy."""
    i = f"(range * 2654435761 % {rows})" if shuffled else "range"
    episode, action = f"{i} // {horizon}", "(hash(range) % 4)::INTEGER"
    if text:
        episode, action = f"'run-' || ({episode})", f"['up', 'down', 'left', 'right'][{action} + 1]"
    probs = "".join(f", round(0.2 + 0.1 * random(), 4) AS prob_c{k}" for k in range(candidates))
    duckdb.sql(
        f"SELECT {episode} AS episode, {i} % {horizon} AS step, {action} AS action, "
        f"round(random(), 4) AS reward, 0.25::DOUBLE AS behavior_prob{probs} FROM range({rows})"
    ).query("log", f"COPY log TO '{path}'")
    return path
