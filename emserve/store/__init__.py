"""The database: its tables, the transitions of a job, and the queries of the API and the workers."""
