import os
import uuid

import pytest


@pytest.fixture(scope="session")
def server_url():
    url = os.environ.get("SPIN_TEST_POSTGRES_URL")
    if not url:
        pytest.skip("SPIN_TEST_POSTGRES_URL is not set; `.ci/postgres start DIR` prints one")
    return url


@pytest.fixture
def database_url(server_url):
    """A new, empty database, dropped afterwards."""
    import psycopg

    name = f"spin_test_{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield f"{server_url.rpartition('/')[0]}/{name}"
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
