"""Lines of user code, and the public views that docs/sql.md describes.

Each view keeps the run's name in every GROUP BY and PARTITION BY, so that a filter on it reaches
the indexes, and the run's id too, so that Citus can work within a shard.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "line_texts",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("file_id", sa.BigInteger(), nullable=False),
        sa.Column("line", sa.Integer(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "file_id", "line", name="pk_line_texts"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "stack_lines",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("stack_id", sa.BigInteger(), nullable=False),
        sa.Column("file_id", sa.BigInteger(), nullable=False),
        sa.Column("line", sa.Integer(), nullable=False),
        sa.Column("is_own", sa.Boolean(), nullable=False),
        sa.Column("is_first", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "stack_id", "file_id", "line", name="pk_stack_lines"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "unsettled_stacks",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("awaited_id", sa.BigInteger(), nullable=False),
        sa.Column("stack_id", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "awaited_id", "stack_id", name="pk_unsettled_stacks"),
        sqlite_with_rowid=False,
    )
    for name, query in {
        "v_runs": _runs(),
        "v_writers": _writers(),
        "v_steps": _steps(),
        "v_alerts": _alerts(),
        "v_gaps": _gaps(),
        "v_sources": _sources(),
        "v_lines": _lines(),
        "v_line_costs": _line_costs(),
        "v_tensors": _tensors(),
        "v_tensor_history": _tensor_history(),
    }.items():
        op.execute(f"CREATE VIEW {name} AS {query}")


# The views.


def _runs() -> str:
    # A run has the steps of its furthest writer.
    writers = f"""(
        SELECT w.*, first_value(steps) OVER (
            PARTITION BY run, run_id ORDER BY last_step DESC, rank, id) AS run_steps
        FROM {_writer_states()} w
    ) w"""
    totals = _grouped(
        writers,
        "run, run_id, created_us",
        **_sums("traces", "measured", "non_finite", "pruned_traces", "lost_batches", "gaps"),
        writers="count(*)",
        silent="count(*) FILTER (WHERE state = 'silent')",
        running="count(*) FILTER (WHERE state = 'running')",
        damaged="count(damage_step)",
        first_damage_step="min(nullif(damage_step, -1))",
        updated_us="max(last_seen_us)",
        steps="max(run_steps)",
    )
    return f"""
    SELECT run,
        CASE WHEN silent > 0 THEN 'silent' WHEN running > 0 THEN 'running' ELSE 'finished' END
            AS state,
        {_health("damaged > 0")} AS health, first_damage_step,
        {_time("created_us")} AS created_at, {_time("updated_us")} AS updated_at,
        writers, steps, {_TRACES}, pruned_traces, lost_batches, gaps
    FROM {totals} totals"""


def _writers() -> str:
    return f"""
    SELECT run, rank, id AS writer_id,
        nullif(host, '') AS host, nullif(framework, '') AS framework,
        {_either("tags", "CAST(tags AS jsonb)")} AS tags, state,
        {_health("damage_step IS NOT NULL")} AS health,
        nullif(damage_step, -1) AS first_damage_step,
        {_time("first_seen_us")} AS first_seen_at, {_time("last_seen_us")} AS last_seen_at,
        steps, {_TRACES}, pruned_traces, lost_batches, gaps
    FROM {_writer_states()} w"""


def _steps() -> str:
    def norm(of: str) -> str:
        # A sum of squares from 1e279 up stands for one that overflowed.
        return f"""CASE WHEN {of}s > 0 AND bad_{of}s = 0 AND {of}_squares < 1e279
            THEN sqrt({of}_squares) END"""

    return f"""
    SELECT run, rank, writer_id, step, {_time("first_us")} AS started_at,
        {_health("bad_losses + bad_gradients + bad_weights > 0")} AS health,
        CASE WHEN losses > 0 AND bad_losses = 0 THEN loss_sum / losses END AS loss,
        {norm("gradient")} AS gradient_norm, {norm("weight")} AS weight_norm,
        skipped_gradients > 0 AS is_skipped, {_TRACES}
    FROM {_of_writers("step_health")} t
    WHERE step >= 0"""


def _alerts() -> str:
    kinds = "damage", "exploding_gradients", "vanishing_gradients", "stalled_weights"
    return f"""
    SELECT run, rank, writer_id, {_word("kind", *kinds, "silent_writer")} AS kind,
        nullif(step, -1) AS step, {_time("raised_us")} AS raised_at, detail
    FROM {_of_writers("alerts")} t
    UNION ALL
    SELECT run, rank, id, 'silent_writer',
        nullif(last_step, -1), {_time(f"last_seen_us + {_SILENCE_US}")},
        'The writer sent nothing for 5 minutes, and had not finished.'
    FROM {_writer_states()} w
    WHERE state = 'silent'"""


def _gaps() -> str:
    return f"""
    SELECT run, rank, writer_id, {_word("kind", "dropped", "damaged", "skipped", "hidden")} AS kind,
        detail, t.count AS times,
        nullif(first_step, -1) AS first_step, nullif(last_step, -1) AS last_step
    FROM {_of_writers("gaps")} t"""


def _sources() -> str:
    counts = "nodes", "tensors", "traces", "measured", "non_finite"
    # A union, since SQLite would not carry the filter into the far side of an outer join.
    parts = f"""(
        SELECT s.run, s.run_id, l.file_id, l.line, {", ".join(counts)}
        FROM {_stack_totals()} s
        {_then()} stack_lines l ON l.run_id = s.run_id AND l.stack_id = s.stack_id AND l.is_first
        UNION ALL
        SELECT r.name, f.run_id, f.id, 0, 0, 0, 0, 0, 0
        FROM runs r {_then()} source_files f ON f.run_id = r.id
    ) parts"""
    totals = _grouped(parts, "run, run_id, file_id", **_sums(*counts), line="min(nullif(line, 0))")
    return f"""
    SELECT run, path, digest, is_library, unreadable_reason,
        CASE WHEN NOT is_library THEN line END AS first_line,
        CASE WHEN NOT is_library THEN nodes END AS nodes,
        CASE WHEN NOT is_library THEN tensors END AS tensors,
        CASE WHEN NOT is_library THEN traces END AS traces,
        CASE WHEN NOT is_library THEN measured END AS measured_traces,
        CASE WHEN NOT is_library AND measured > 0 THEN non_finite END AS non_finite_traces
    FROM {totals} t {_FILE}"""


def _lines() -> str:
    parts = f"""(
        SELECT s.*, l.file_id, l.line
        FROM {_stack_totals()} s
        {_then()} stack_lines l ON l.run_id = s.run_id AND l.stack_id = s.stack_id
    ) parts"""
    totals = _grouped(parts, "run, run_id, file_id, line", **_MADE)
    return f"""
    SELECT run, path, digest, t.line, {_TEXT}, nodes, tensors, {_TRACES}, {_KINDS},
        bad_step AS first_non_finite_step
    FROM {totals} t {_FILE}
    WHERE t.line > 0 AND NOT is_library"""


def _line_costs() -> str:
    totals = f"""(
        SELECT r.name AS run, t.run_id, l.file_id, l.line, count(DISTINCT t.node_id) AS nodes,
            CAST(sum(profiled) AS bigint) AS executions,
            CAST(sum(op_ns) AS bigint) AS op_ns, CAST(sum(exec_ns) AS bigint) AS exec_ns
        FROM runs r {_then()} node_totals t ON t.run_id = r.id {_NODE} {_OWN_LINE}
        WHERE profiled > 0
        GROUP BY r.name, t.run_id, l.file_id, l.line
    )"""
    return f"""
    SELECT run, path, digest, nullif(t.line, 0) AS line, {_TEXT}, nodes, executions, op_ns, exec_ns
    FROM {totals} t {_FILE}"""


def _tensors() -> str:
    return f"""
    SELECT run, rank, writer_id, {_TENSOR},
        nullif(op_type, '') AS op_type, nullif(module, '') AS module,
        {_word("phase", "forward", "backward", "optimizer")} AS phase,
        path, nullif(line, 0) AS line, {_TRACES}, {_KINDS}, {_BAD_STEP} AS first_non_finite_step
    FROM {_of_writers("tensor_totals")} t {_NODE} {_OWN_LINE}
    LEFT JOIN source_files f ON f.run_id = t.run_id AND f.id = l.file_id"""


def _tensor_history() -> str:
    return f"""
    SELECT run, rank, writer_id, {_TENSOR}, first_step, last_step,
        t.min, t.max, norm AS max_norm, non_finite AS non_finite_traces
    FROM {_of_writers("tensor_ranges")} t {_NODE}
    WHERE first_step >= 0"""


# What several views share. `t` is the table that a view starts from.


def _sums(*names: str) -> dict[str, str]:
    return {name: f"sum({name})" for name in names}


_SILENCE_US = 300_000_000
_NODE = "LEFT JOIN nodes n ON n.run_id = t.run_id AND n.id = t.node_id"
_OWN_LINE = "LEFT JOIN stack_lines l ON l.run_id = t.run_id AND l.stack_id = n.stack_id AND is_own"
_FILE = "LEFT JOIN source_files f ON f.run_id = t.run_id AND f.id = t.file_id"
# Not a join: Citus would gather every run first, with two outer joins above a union.
_TEXT = """(SELECT x.text FROM line_texts x
    WHERE x.run_id = t.run_id AND x.file_id = t.file_id AND x.line = t.line) AS text"""
_TENSOR = "coalesce(n.name, 'unknown') || ':' || CAST(slot AS text) AS tensor, node_id, slot"
_BAD_STEP = "CASE WHEN non_finite > 0 THEN nullif(first_bad_step, -1) END"
_TRACES = """traces, measured AS measured_traces,
    CASE WHEN measured > 0 THEN non_finite END AS non_finite_traces"""
_KINDS = """CASE WHEN measured > 0 THEN nan END AS nan_traces,
    CASE WHEN measured > 0 THEN inf END AS inf_traces"""
_MADE = {
    **_sums("nodes", "tensors", "traces", "measured", "non_finite", "nan", "inf"),
    "bad_step": "min(bad_step)",
}


def _writer_states() -> str:
    """Each writer, with what `runs` and `watch` work out about it."""
    now_us = _either("(julianday('now') - 2440587.5) * 86400e6", "extract(epoch FROM now()) * 1e6")
    framework = _either(
        "substr(framework, 1, instr(framework || ' ', ' ') - 1)", "split_part(framework, ' ', 1)"
    )
    checks = "losses + gradients + weights + bad_losses + bad_gradients + skipped_gradients"
    its = "WHERE t.run_id = w.run_id AND t.writer_id = w.id"

    def is_checked(step: str) -> str:
        return f"coalesce((SELECT {checks} FROM step_health t {its} AND step = {step}), 0) > 0"

    # Ops that trail the last update are no step.
    writers = f"""
    SELECT r.name AS run, r.created_us, w.*, w.last_sequence - w.batches AS lost_batches,
        CASE WHEN {is_checked("w.last_step - 1")} AND NOT {is_checked("w.last_step")}
             THEN w.last_step ELSE w.last_step + 1 END AS steps,
        (SELECT min(step) FROM alerts t {its} AND kind = 1) AS damage_step,
        (SELECT count(*) FROM gaps t {its}) AS gaps,
        coalesce((SELECT t.traces FROM prunings t {its}), 0) AS pruned_traces,
        max(w.traces) OVER (PARTITION BY r.name, w.run_id) AS most_traces
    FROM runs r {_then()} writers w ON w.run_id = r.id"""
    # Silence counts only in the latest attempt, of which a writer with no traces is no part unless
    # none has any.
    return f"""(
    SELECT w.*,
        CASE WHEN finished THEN 'finished'
             WHEN last_seen_us + {_SILENCE_US} >= {now_us} THEN 'running'
             WHEN traces = 0 AND most_traces > 0 OR last_seen_us < max(first_seen_us) OVER (
                PARTITION BY run, run_id, rank, {framework}, traces > 0) THEN 'abandoned'
             ELSE 'silent' END AS state
    FROM ({writers}) w)"""


def _stack_totals() -> str:
    """What the nodes of each stack made, on all ranks."""
    # Not a join: until it has statistics, PostgreSQL would search all the totals for each node.
    parts = f"""(
        SELECT r.name AS run, t.run_id, node_id, CAST(NULL AS bigint) AS stack_id,
            0 AS nodes, count(DISTINCT slot) AS tensors,
            sum(traces) AS traces, sum(measured) AS measured, sum(non_finite) AS non_finite,
            sum(nan) AS nan, sum(inf) AS inf, min({_BAD_STEP}) AS bad_step
        FROM runs r {_then()} tensor_totals t ON t.run_id = r.id
        GROUP BY r.name, t.run_id, node_id
        UNION ALL
        SELECT r.name, n.run_id, n.id, n.stack_id, 1, 0, 0, 0, 0, 0, 0, NULL
        FROM runs r {_then()} nodes n ON n.run_id = r.id
    ) parts"""
    nodes = _grouped(parts, "run, run_id, node_id", stack_id="max(stack_id)", **_MADE)
    return _grouped(f"{nodes} by_node", "run, run_id, stack_id", **_MADE)


def _of_writers(table: str) -> str:
    """A per-writer table, with the run's name and the rank."""
    return f"""(
    SELECT r.name AS run, w.rank, t.* FROM runs r {_then()} writers w ON w.run_id = r.id
    {_then()} {table} t ON t.run_id = w.run_id AND t.writer_id = w.id)"""


def _grouped(source: str, keys: str, **totals: str) -> str:
    """GROUP BY, to integers. SQLite hands a filter down to a subquery only through a window."""
    over = _either("OVER by_keys", "")
    listed = ", ".join(f"CAST({total} {over} AS bigint) AS {as_}" for as_, total in totals.items())
    return _either(
        f"(SELECT DISTINCT {keys}, {listed} FROM {source} WINDOW by_keys AS (PARTITION BY {keys}))",
        f"(SELECT {keys}, {listed} FROM {source} GROUP BY {keys})",
    )


def _health(is_damaged: str) -> str:
    return f"""CASE WHEN {is_damaged} THEN 'damaged' WHEN non_finite > 0 THEN 'non_finite'
        WHEN measured > 0 THEN 'finite' END"""


def _word(column: str, *words: str) -> str:
    """An enum's values from 1, by name."""
    cases = " ".join(f"WHEN {value} THEN '{word}'" for value, word in enumerate(words, 1))
    return f"CASE {column} {cases} END"


def _time(us: str) -> str:
    moment = _either(
        f"strftime('%Y-%m-%d %H:%M:%f', ({us}) / 1e6, 'unixepoch')", f"to_timestamp(({us}) / 1e6)"
    )
    # A writer's clock can say anything, and most clients fail on a year past 9999.
    return f"CASE WHEN {us} BETWEEN 1 AND 253402214400000000 THEN {moment} END"


def _then() -> str:
    """An inner join. SQLite has no statistics to go by, and keeps the order of a CROSS JOIN."""
    return _either("CROSS JOIN", "JOIN")


def _either(sqlite: str, postgresql: str) -> str:
    return sqlite if op.get_bind().dialect.name == "sqlite" else postgresql
