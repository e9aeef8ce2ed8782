import json

import httpx
import openai
import pytest
from serving import DATA, EMBEDDER, Server, make_chat_model, make_reranker, read_json


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return make_reranker(tmp_path_factory.mktemp("models") / "ranker")


@pytest.fixture(scope="session")
def learnt():
    """What transformers gave for keel-tiny."""
    return read_json(DATA / "Learnt/keel-tiny.json")


@pytest.fixture(scope="session")
def server(chat_model, reranker):
    with Server(chat_model, EMBEDDER, reranker, "--weights", "fp32", "--context", 512) as started:
        yield started
        assert started.stop() == 0


@pytest.fixture(scope="session")
def client_of():
    def connect(server, key=None):
        return openai.OpenAI(
            base_url=server.announced["url"] + "/v1",
            api_key=key or server.key or "unused",
            max_retries=0,
            http_client=httpx.Client(trust_env=False, timeout=60),
            _strict_response_validation=True,
        )

    return connect


@pytest.fixture(scope="session")
def client(server, client_of):
    return client_of(server)


@pytest.fixture(scope="session")
def error_of():
    def check(response, status):
        """Returns the error in a response, which must have OpenAI's shape."""
        body = json.load(response)
        assert response.status == status, body
        assert response.headers["Content-Type"] == "application/json"
        assert body["error"].keys() == {"message", "type", "param", "code"}
        return body["error"]

    return check
