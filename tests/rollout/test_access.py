"""Keys go only to their own servers, and into no message. These tests need a listener, but nothing of SGLang."""

import json
import shutil
from contextlib import contextmanager
from urllib.parse import quote

import pytest
from pydantic import TypeAdapter, ValidationError

from megatron_rl import InputError, RolloutError, Sample
from megatron_rl.rollout import SGLangEngine, SGLangTeacher
from megatron_rl.rollout.sglang.replicas import ServerURL
from tests.support.servers import listening

KEY = 'made/up"secret'


@contextmanager
def listener(model, answer=(401, "{}"), info=None):
    """Yield a URL that names `model` and gives `answer` to /generate, and the credentials that were sent to it."""
    sent, info = set(), info or {"tokenizer_path": model, "max_req_input_len": 99}

    def respond(request, body):
        sent.add(request.headers["Authorization"])
        return answer if request.path == "/generate" else (200, json.dumps(info))

    with listening(respond) as url:
        yield url, sent


def score(teacher):
    return teacher.compute_teacher_logps([Sample(prompt=[3], response=[4])], temperature=1.0)


@pytest.mark.parametrize(
    "form",
    [
        "http://me:secret@{}",
        "http://secret@{}",
        "http://{}/?token=secret",
        "http://{}/#secret",
        "http://{}/;key=secret",
        "me:secret@{}",
        "secret://{}",
        "http://{}secret",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_quoted(tiny, form):
    with listener(tiny("llama")) as (plain, sent):
        url = form.format(plain.removeprefix("http://"))
        for kind in (SGLangEngine, SGLangTeacher):
            with pytest.raises(InputError, match="A server's URL") as refusal:
                kind([plain, url])
            assert "secret" not in str(refusal.value)
    with pytest.raises(ValidationError) as invalid:
        TypeAdapter(ServerURL).validate_python(url)
    assert ("secret" in invalid.value.errors()[0]["msg"], sent) == (False, set())


@pytest.mark.parametrize("url", ["http://[::1]:30000", "https://node_7.example/sglang/", "http://node"])
def test_an_ordinary_url_stays_as_it_is(url):
    assert TypeAdapter(ServerURL).validate_python(url) == url


@pytest.mark.parametrize(("own", "wanted"), [("", None), ("teachers", "Bearer teachers")])
def test_a_teacher_gets_only_its_own_key(tiny, monkeypatch, own, wanted):
    monkeypatch.setenv("SGLANG_API_KEY", "rollouts")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admins")
    monkeypatch.setenv("SGLANG_TEACHER_API_KEY", own)
    with (
        listener(tiny("llama")) as (url, sent),
        SGLangTeacher(url) as teacher,
        pytest.raises(RolloutError, match=r"401.*\$SGLANG_TEACHER_API_KEY"),
    ):
        score(teacher)
    assert sent == {wanted}


@pytest.mark.parametrize(
    "answer",
    [
        (401, json.dumps({"error": f"Bearer {KEY}"})),
        (401, json.dumps({"error": KEY}).replace("/", "\\/")),
        (400, f"see /login?key={quote(KEY, safe='')}"),
        (200, json.dumps({"error": "x" * 178 + KEY})),
        (200, json.dumps({"output_ids": [], "meta_info": {"weight_version": 0, "finish_reason": {"type": KEY}}})),
    ],
)
def test_a_key_that_a_server_echoes_is_not_shown(tiny, answer):
    with (
        listener(tiny("llama"), answer) as (url, _),
        SGLangEngine(url, api_key=KEY, admin_api_key=KEY[:2], retries=0) as engine,
        SGLangTeacher(url, api_key=KEY, retries=0) as teacher,
    ):
        with pytest.raises(RolloutError, match="<key>") as first:
            engine.generate([[3]], max_new_tokens=1)
        with pytest.raises(RolloutError) as second:
            score(teacher)
    assert not any(part in f"{first.value} {second.value}" for part in ("made", "secret"))


def test_another_service_at_the_address_is_named_and_not_quoted(tiny):
    with listener(tiny("llama"), info=["secret"]) as (url, _), pytest.raises(RolloutError) as refusal:
        SGLangEngine(url)
    assert str(refusal.value) == f"{url} did not answer /server_info as SGLang does. Check the address."


@pytest.mark.parametrize("kind", [SGLangEngine, SGLangTeacher])
@pytest.mark.parametrize(("name", "most"), [("timeout", 1e6), ("retries", 1000), ("max_requests", 1_000_000)])
def test_an_option_works_up_to_its_limit_and_is_refused_past_it(tiny, kind, name, most):
    with listener(tiny("llama")) as (url, sent):
        with pytest.raises(ValueError, match=f"(?s){name}.*less than or equal"):
            kind(url, **{name: most + 1})
        assert not sent
        kind(url, **{name: most}).shutdown()


@pytest.mark.parametrize("path", ["~/base", "./base"])
def test_the_models_path_may_start_at_home_or_here(tiny, tmp_path, monkeypatch, path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "base")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2]}))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with listener(path) as (url, _), SGLangEngine(url, model=path) as engine, SGLangTeacher(url) as teacher:
        monkeypatch.chdir(folder)
        assert (engine.stop_token_ids, teacher.model_path) == ([1, 2], str(folder))
