"""Create the tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Integer = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Time = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "counters",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("value", Integer, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_counters"),
    )
    op.create_table(
        "datasets",
        sa.Column("seq", Integer, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("inline", sa.Boolean, nullable=False),
        sa.Column("n_rows", Integer, nullable=False),
        sa.Column("created_at", Time, nullable=False),
        sa.Column("warnings", sa.JSON, nullable=False),
        sa.Column("columns", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("seq", name="pk_datasets"),
        sa.UniqueConstraint("id", name="uq_datasets_id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_datasets_project_seq", "datasets", ["project", "seq"])
    op.create_table(
        "fits",
        sa.Column("seq", Integer, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("revision", Integer, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("family", sa.Text, nullable=False),
        sa.Column("dataset_id", sa.Text, nullable=False),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("request_hash", sa.Text),
        sa.Column("attempts", Integer, nullable=False),
        sa.Column("winning_run", Integer),
        sa.Column("winning_candidate", Integer),
        sa.Column("created_at", Time, nullable=False),
        sa.Column("started_at", Time),
        sa.Column("finished_at", Time),
        sa.Column("webhook_due_at", Time),
        sa.Column("webhook", sa.JSON),
        sa.Column("progress", sa.JSON, nullable=False),
        sa.Column("error", sa.JSON),
        sa.Column("result", sa.JSON),
        sa.Column("warnings", sa.JSON, nullable=False),
        sa.Column("metadata", sa.JSON, nullable=False),
        sa.Column("model", sa.JSON, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("seq", name="pk_fits"),
        sa.UniqueConstraint("id", name="uq_fits_id"),
        sa.UniqueConstraint("project", "idempotency_key", name="uq_fits_project_idempotency_key"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_fits_finished_at", "fits", ["finished_at"])
    op.create_index("ix_fits_project_dataset_id_seq", "fits", ["project", "dataset_id", "seq"])
    op.create_index("ix_fits_project_family_seq", "fits", ["project", "family", "seq"])
    op.create_index("ix_fits_project_name_seq", "fits", ["project", "name", "seq"])
    op.create_index("ix_fits_project_seq", "fits", ["project", "seq"])
    op.create_index("ix_fits_project_status_seq", "fits", ["project", "status", "seq"])
    op.create_index("ix_fits_webhook_due_at", "fits", ["webhook_due_at"])
    op.create_table(
        "keys",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("created_at", Time, nullable=False),
        sa.Column("revoked_at", Time),
        sa.PrimaryKeyConstraint("id", name="pk_keys"),
        sa.UniqueConstraint("digest", name="uq_keys_digest"),
    )
    op.create_table(
        "sessions",
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("key_id", sa.Text, nullable=False),
        sa.Column("expires_at", Time, nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_sessions"),
        sa.ForeignKeyConstraint(["key_id"], ["keys.id"], name="fk_sessions_key_id"),
    )
    op.create_table(
        "projects",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("recent_use", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_projects"),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("pid", Integer, nullable=False),
        sa.Column("threads", Integer, nullable=False),
        sa.Column("started_at", Time, nullable=False),
        sa.Column("seen_at", Time, nullable=False),
        sa.Column("expires_at", Time, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
    )
    op.create_table(
        "aliases",
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("fit_id", sa.Text, nullable=False),
        sa.Column("updated_at", Time, nullable=False),
        sa.PrimaryKeyConstraint("project", "name", name="pk_aliases"),
        sa.ForeignKeyConstraint(["fit_id"], ["fits.id"], name="fk_aliases_fit_id", ondelete="RESTRICT"),
    )
    op.create_index("ix_aliases_fit_id", "aliases", ["fit_id"])
    op.create_table(
        "candidates",
        sa.Column("fit_id", sa.Text, nullable=False),
        sa.Column("candidate", Integer, nullable=False),
        sa.Column("run", Integer),
        sa.Column("log_likelihood", sa.Double),
        sa.Column("n_parameters", Integer),
        sa.Column("aic", sa.Double),
        sa.Column("bic", sa.Double),
        sa.Column("icl", sa.Double),
        sa.Column("model", sa.JSON, nullable=False),
        sa.Column("warnings", sa.JSON, nullable=False),
        sa.Column("document", sa.JSON),
        sa.PrimaryKeyConstraint("fit_id", "candidate", name="pk_candidates"),
        sa.ForeignKeyConstraint(["fit_id"], ["fits.id"], name="fk_candidates_fit_id", ondelete="CASCADE"),
    )
    op.create_table(
        "fit_details",
        sa.Column("fit_id", sa.Text, nullable=False),
        sa.Column("plan", sa.JSON, nullable=False),
        sa.Column("parameters", sa.JSON),
        sa.PrimaryKeyConstraint("fit_id", name="pk_fit_details"),
        sa.ForeignKeyConstraint(["fit_id"], ["fits.id"], name="fk_fit_details_fit_id", ondelete="CASCADE"),
    )
    op.create_table(
        "iterations",
        sa.Column("fit_id", sa.Text, nullable=False),
        sa.Column("run", Integer, nullable=False),
        sa.Column("iteration", Integer, nullable=False),
        sa.Column("step", sa.Text, nullable=False),
        sa.Column("elapsed_seconds", sa.Double, nullable=False),
        sa.Column("expected_log_joint", sa.Double, nullable=False),
        sa.Column("entropy", sa.Double, nullable=False),
        sa.Column("elbo", sa.Double, nullable=False),
        sa.Column("log_likelihood", sa.Double, nullable=False),
        sa.Column("kl", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("fit_id", "run", "iteration", name="pk_iterations"),
        sa.ForeignKeyConstraint(["fit_id"], ["fits.id"], name="fk_iterations_fit_id", ondelete="CASCADE"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "jobs",
        sa.Column("fit_id", sa.Text, nullable=False),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("crashes", Integer, nullable=False),
        sa.Column("seconds_at_crash", sa.Double, nullable=False),
        sa.Column("stalled_since", Time),
        sa.Column("checkpoint", sa.LargeBinary),
        sa.PrimaryKeyConstraint("fit_id", name="pk_jobs"),
        sa.ForeignKeyConstraint(["fit_id"], ["fits.id"], name="fk_jobs_fit_id", ondelete="CASCADE"),
    )
    op.create_table(
        "runs",
        sa.Column("fit_id", sa.Text, nullable=False),
        sa.Column("run", Integer, nullable=False),
        sa.Column("candidate", Integer, nullable=False),
        sa.Column("initial_log_likelihood", sa.Double),
        sa.Column("log_likelihood", sa.Double),
        sa.Column("n_iterations", Integer, nullable=False),
        sa.Column("stop_reason", sa.Text),
        sa.Column("snapshot_stride", Integer, nullable=False),
        sa.PrimaryKeyConstraint("fit_id", "run", name="pk_runs"),
        sa.ForeignKeyConstraint(["fit_id"], ["fits.id"], name="fk_runs_fit_id", ondelete="CASCADE"),
    )
    op.create_table(
        "snapshots",
        sa.Column("fit_id", sa.Text, nullable=False),
        sa.Column("run", Integer, nullable=False),
        sa.Column("iteration", Integer, nullable=False),
        sa.Column("parameters", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("fit_id", "run", "iteration", name="pk_snapshots"),
        sa.ForeignKeyConstraint(["fit_id"], ["fits.id"], name="fk_snapshots_fit_id", ondelete="CASCADE"),
    )
    op.create_table(
        "parts",
        sa.Column("id", Integer, nullable=False),
        sa.Column("fit_id", sa.Text, nullable=False),
        sa.Column("position", Integer, nullable=False),
        sa.Column("due_at", Time),
        sa.Column("claim", sa.Text),
        sa.Column("worker_id", sa.Text),
        sa.Column("crashes", Integer, nullable=False),
        sa.Column("work", sa.LargeBinary),
        sa.Column("result", sa.LargeBinary),
        sa.PrimaryKeyConstraint("id", name="pk_parts"),
        sa.ForeignKeyConstraint(["fit_id"], ["jobs.fit_id"], name="fk_parts_fit_id", ondelete="CASCADE"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_parts_due_at", "parts", ["due_at"])
    op.create_index("ix_parts_fit_id", "parts", ["fit_id"])
