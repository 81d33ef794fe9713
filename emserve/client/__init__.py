"""The Python client. Its public names are those that `emserve` itself exports."""
