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
    op.add_column("datasets", sa.Column("content_hash", sa.Text))
    op.add_column("candidates", sa.Column("figures", sa.JSON(none_as_null=True)))
    # With a constant default, neither database rewrites the table.
    op.add_column("runs", sa.Column("initial_log_prior", sa.Double, nullable=False, server_default="0"))
    op.add_column("iterations", sa.Column("log_prior", sa.Double, nullable=False, server_default="0"))
