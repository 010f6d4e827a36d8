import uuid

import pytest
from support.s3 import s3_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, s3_server(patch, tmp_path_factory.mktemp("aws")) as running:
        yield running


@pytest.fixture(autouse=True)
def s3(server):
    server.refuse, server.requests = lambda *_: None, []
    return server


@pytest.fixture
def bucket(s3):
    s3.files.mkdir(name := uuid.uuid4().hex)
    return name
