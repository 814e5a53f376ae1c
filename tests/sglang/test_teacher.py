import contextlib

import pytest
import torch
from peft import LoraConfig

from megatron_rl import InputError, MegatronWorker, RolloutError, Sample
from megatron_rl.losses import GKDLoss
from megatron_rl.rollout import SGLangTeacher
from tests.support import forms, reference, servers
from tests.support.models import VOCAB, make_samples
from tests.support.servers import KEYS, proxy
from tests.support.workers import config, step_gradient

pytestmark = pytest.mark.sglang


def test_a_served_teacher_gives_the_gradient_of_one_on_the_workers(restored, tiny):
    server, loss = restored("qwen3"), GKDLoss(top_k=5)
    samples = [
        sample.replace(teacher_prompt=[9] * (at + 1) if at % 2 else None) for at, sample in enumerate(make_samples())
    ]
    with SGLangTeacher(server.url, api_key=KEYS["api_key"]) as teacher:
        tops, logps = teacher.compute_teacher_topk(samples, 5), teacher.compute_teacher_logps(samples, temperature=1.0)
    with MegatronWorker(config(tiny("llama"))) as worker:
        taught = [sample.replace(teacher_topk=top) for sample, top in zip(samples, tops, strict=True)]
        _, gradient = step_gradient(worker, lambda: worker.train_step(taught, loss))
    with MegatronWorker(config(tiny("llama"))) as worker:
        worker.init_teacher_model(server.model)
        torch.testing.assert_close(logps, worker.compute_teacher_logps(samples), rtol=0, atol=1e-4)
        _, wanted = step_gradient(worker, lambda: worker.train_step(samples, loss))
    torch.testing.assert_close(gradient, wanted, rtol=1e-4, atol=1e-6)


def test_a_temperature_that_the_server_would_ignore_is_refused(restored):
    with SGLangTeacher(restored("qwen3").url, api_key=KEYS["api_key"]) as teacher:
        with pytest.raises(InputError, match=r"temperature=0\.5 cannot be honoured"):
            teacher.compute_teacher_logps(make_samples(), temperature=0.5)
        with pytest.raises(InputError, match=r"temperature=2 cannot be honoured"):
            teacher.compute_teacher_topk(make_samples(), 4, temperature=2)


def test_the_vocabularys_last_id_is_scored_as_any_other(restored):
    server, last = restored("qwen3"), VOCAB - 1
    sample = Sample(prompt=[3, last], response=[last, 0, 5, last])
    with SGLangTeacher(server.url, api_key=KEYS["api_key"], retries=0) as teacher:
        [logps] = teacher.compute_teacher_logps([sample], temperature=1.0)
        [top] = teacher.compute_teacher_topk([sample], VOCAB)
    wanted = reference.distribution(reference.load(server.model), sample).detach()
    torch.testing.assert_close(logps, wanted[range(4), sample.response.long()], rtol=0, atol=1e-4)
    assert top.ids.sort().values.tolist() == [list(range(VOCAB))] * 4
    torch.testing.assert_close(top.logprobs.float(), wanted.gather(1, top.ids.long()), rtol=0, atol=1e-4)


def test_scores_of_other_tokens_are_an_error(restored):
    def shift(route, body):
        if route == "/generate":
            body["input_ids"][-1] = (body["input_ids"][-1] + 1) % 37

    with (
        proxy(restored("qwen3").url, shift) as (url, _),
        SGLangTeacher(url, api_key=KEYS["api_key"], retries=0) as teacher,
        pytest.raises(RolloutError, match=r"did not score each token of samples\[0\]"),
    ):
        teacher.compute_teacher_logps(make_samples()[:1], temperature=1.0)


@pytest.mark.parametrize(("name", "form"), [("moe", forms.state_dict), ("llama3-tied", forms.head_only)])
def test_a_server_that_skipped_tensors_is_used_only_after_a_whole_update(tiny, tmp_path, name, form):
    model = forms.rewritten(tiny(name, intermediate_size=64), tmp_path / "model", form)
    flags = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": "o_proj"}
    with contextlib.closing(servers.start(model, **flags)) as process:
        url, lora = process.wait(240), LoraConfig(r=4, target_modules=["o_proj"])
        with pytest.raises(InputError, match="under no other name"):
            SGLangTeacher(url, api_key=KEYS["api_key"])
        with MegatronWorker(config(model, lora=lora)) as worker, servers.engine(url) as rollout:
            with pytest.raises(RolloutError, match="log-probs differ"):
                worker.update_weights(rollout, adapter_only=True)
            worker.update_weights(rollout)
            wanted = torch.cat(worker.compute_logps(make_samples()))
        torch.testing.assert_close(servers.served_logprobs(url, make_samples()), wanted, rtol=0, atol=1e-4)
