import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect, text

from emserve.errors import Unavailable
from emserve.store.database import reading, writing
from emserve.store.migration import check_schema, migrate
from emserve.store.schema import metadata


def test_the_migrations_make_the_schema_of_the_models(make_stack, backend):
    with reading(make_stack(backend).engine) as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        for table in metadata.sorted_tables:  # which Alembic does not compare
            key = inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()


def test_a_newer_schema_is_neither_used_nor_migrated(make_stack, backend):
    engine = make_stack(backend).engine
    with writing(engine) as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    for step in (check_schema, migrate):
        with pytest.raises(Unavailable, match="Run that version"):
            step(engine)


@pytest.mark.parametrize("command", ["api", "worker"])
def test_start_up_on_an_empty_database_names_the_command_that_mends_it(make_stack, tmp_path, command):
    refusal = make_stack().run(command, data_dir=tmp_path)
    assert refusal.returncode == 1
    assert "emserve migrate" in refusal.stderr
    assert "Traceback" not in refusal.stderr


def test_migrations_may_run_at_the_same_time(make_stack, postgres):
    stack, empty = make_stack(), postgres.new_database()
    migrations = [stack.spawn("migrate", database_url=empty) for _ in range(2)]
    assert [migration.wait(60) for migration in migrations] == [0, 0], stack.log()
