import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer


@pytest.fixture(scope="session")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(s3_endpoint):
    bucket = boto3.resource("s3", endpoint_url=s3_endpoint).Bucket(f"bucket-{uuid.uuid4()}")
    bucket.create()
    return bucket
