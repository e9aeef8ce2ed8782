"""Who may call. The foreign names here are only text in headers."""

import subprocess

import openai
import pytest
from serving import EMBEDDER, Server, command, environment

PAGE = "https://app.example"


@pytest.fixture(scope="module")
def guarded():
    with Server(EMBEDDER, "--allow-origin", PAGE, "--allow-host", "keel.example", key="secret") as server:
        yield server


def test_the_key_is_needed_everywhere_but_for_health(guarded, client_of, error_of):
    assert [model.id for model in client_of(guarded).models.list()] == ["bert"]
    with pytest.raises(openai.AuthenticationError):
        client_of(guarded, "Secret").models.list()
    for given in ("", "Bearer", "Bearer secre", "Bearer secretsecret", "Basic secret", "secret"):
        for method, path in (("GET", "/metrics"), ("GET", "/v1/models/bert"), ("POST", "/v1/embeddings")):
            response = guarded.request(method, path, Authorization=given)
            assert error_of(response, 401)["code"] == "invalid_api_key"
            assert response.headers["WWW-Authenticate"] == "Bearer"
    assert guarded.request("GET", "/metrics", Authorization="bearer secret").status == 200
    assert guarded.request("GET", "/health", Authorization="").status == 200
    assert "secret" not in guarded.log()


def test_a_file_gives_the_key_ahead_of_the_environment(tmp_path):
    (tmp_path / "key").write_text("filed\n")
    with Server(EMBEDDER, "--api-key-file", tmp_path / "key", key="secret") as server:
        assert server.request("GET", "/v1/models").status == 401
        assert server.request("GET", "/v1/models", Authorization="Bearer filed").status == 200


@pytest.mark.parametrize(
    ("arguments", "key", "named"),
    [
        # These are refused before any socket is made.
        (["--host", "0.0.0.0"], "", "needs an API key"),
        (["--host", "::"], "", "needs an API key"),
        (["--api-key-file", "/dev/null"], "", "one word"),
        ([], "two words", "one word"),
        (["--allow-origin", "app.example"], "", "expected an origin"),
        (["--allow-host", "http://keel.example"], "", "expected a host"),
    ],
)
def test_unsafe_settings_are_refused(arguments, key, named):
    result = subprocess.run(command("no-model", *arguments), env=environment(key), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert named in result.stderr


def test_a_foreign_host_is_forbidden(server, guarded, error_of):
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8000", "[::1]", "[::1]:8000"):
        assert server.request("GET", "/health", Host=host).status == 200
    for host in ("keel.example", "localhost.example", "127.0.0.1.example:80", "localhost:1@a.example", "192.0.2.1", ""):
        assert error_of(server.request("GET", "/health", Host=host), 403)["code"] == "host_not_allowed"
    assert guarded.request("GET", "/health", Host="Keel.example:443").status == 200
    assert guarded.request("GET", "/health", Host="other.example").status == 403


def test_a_foreign_origin_is_forbidden(server, guarded, error_of):
    for method in ("POST", "OPTIONS"):
        for origin in ("null", "http://localhost:1", "http://app.example", PAGE + ".example", PAGE + ":1"):
            response = guarded.request(method, "/v1/embeddings", {"input": "a"}, Origin=origin)
            assert error_of(response, 403)["code"] == "origin_not_allowed"
            assert "Access-Control-Allow-Origin" not in response.headers
    assert server.request("GET", "/health", Origin=PAGE).status == 403
    assert server.request("GET", "/health", Origin=server.announced["url"]).status == 200


def test_an_allowed_origin_can_read_answers_and_errors(guarded):
    asked = guarded.request("OPTIONS", "/v1/embeddings", Origin=PAGE, Authorization="")
    assert (asked.status, asked.headers["Access-Control-Allow-Methods"]) == (204, "POST")
    assert "Authorization" in asked.headers["Access-Control-Allow-Headers"]
    answered = guarded.request("POST", "/v1/embeddings", {"input": "a"}, Origin=PAGE)
    refused = guarded.request("POST", "/v1/embeddings", {"input": "a"}, Origin=PAGE, Authorization="")
    assert (answered.status, refused.status) == (200, 401)
    for response in (asked, answered, refused):
        assert (response.headers["Access-Control-Allow-Origin"], response.headers["Vary"]) == (PAGE, "Origin")


def test_nothing_of_a_request_is_logged(server):
    before = server.log()
    assert server.request("POST", "/v1/completions", {"prompt": "private"}).status == 200
    assert server.request("POST", "/v1/completions", b'{"prompt": "private').status == 400
    assert server.request("GET", "/private%1b[2J").status == 404
    assert server.log() == before
