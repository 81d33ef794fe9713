"""Give the database an id, which its storage repeats, and add the columns of format version 2."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    deployment = op.create_table(
        "deployment",
        sa.Column("id", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_deployment"),
    )
    op.bulk_insert(deployment, [{"id": f"db_{secrets.token_hex(10)}"}])
    op.create_table(
        "deleted_datasets",
        sa.Column("id", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_deleted_datasets"),
    )
    op.add_column("datasets", sa.Column("content_hash", sa.Text))
    op.add_column("candidates", sa.Column("figures", sa.JSON(none_as_null=True)))
    # With a constant default, neither database rewrites the table.
    op.add_column("runs", sa.Column("initial_log_prior", sa.Double, nullable=False, server_default="0"))
    op.add_column("iterations", sa.Column("log_prior", sa.Double, nullable=False, server_default="0"))
    _add_alias_history()


def _add_alias_history() -> None:
    op.create_table(
        "alias_history",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), nullable=False),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("fit_id", sa.Text, nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("seq", name="pk_alias_history"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_alias_history_project_name_seq", "alias_history", ["project", "name", "seq"])
    columns = "project, name, fit_id, updated_at"
    op.execute(f"INSERT INTO alias_history ({columns}) SELECT {columns} FROM aliases")
