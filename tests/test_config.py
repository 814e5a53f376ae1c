import pytest

from megatron_rl import WorkerConfig
from megatron_rl.config import OptimizerConfig, Section


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimiser": {}}, "Unknown key 'optimiser'. Did you mean 'optimizer'"),
        ({"packing": {"max_token": 8}}, "Did you mean 'max_tokens'"),
        ({"parallel": {"tp": 0}}, r"parallel\.tp"),
        ({"temperature": 0}, "temperature"),
        ({"optimizer": {"lr": float("nan")}}, r"optimizer\.lr"),
        ({"optimizer": {"decay": "cosine"}}, "needs decay_steps"),
        ({"optimizer": {"decay_steps": 5}}, "no effect"),
        ({"optimizer": {"momentum": 0.9}}, "momentum has no effect"),
        ({"optimizer": {"lr": True}}, r"(?s)optimizer\.lr.*a number, not true"),
        ({"optimizer": {"betas": [False, 0.9]}}, "a number, not false"),
        ({"optimizer": {"bucket_size": True, "overlap": True}}, "a number, not true"),
        ({"optimizer": {"warmup_steps": 10**30}}, "at most 64 bits"),
        ({"parallel": {"ep": 10**9}}, r"(?s)parallel\.ep.*131072"),
        ({"parallel": {"dp": 10**5, "pp": 10**5}}, "over the limit of 131,072"),
        ({"parallel": {"timeout_minutes": 10**12}}, "timeout_minutes"),
        ({"lora": {"r": True}}, "positive integer"),
        ({"lora": {"rank_pattern": {"q_proj": 10**9}}}, "at most 65,536"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        WorkerConfig(model={"path": "any"}, **options)


def test_one_key_of_a_section_keeps_the_fields_other_defaults():
    class Critic(Section):
        optimizer: OptimizerConfig = OptimizerConfig(lr=1e-5)

    class Run(Section):
        critic: Critic = Critic(optimizer={"weight_decay": 0.1})

    wanted = OptimizerConfig(lr=1e-5, weight_decay=0.1, clip_grad=0.5)
    assert Run(critic={"optimizer": {"clip_grad": 0.5}}).critic.optimizer == wanted
    assert Critic(optimizer={"lr": 1e-6}).optimizer == OptimizerConfig()


def test_a_tilde_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = WorkerConfig(model={"path": "~/base"}, lora="~/adapter")
    assert (config.model.path, config.lora) == ("/home/me/base", "/home/me/adapter")
    assert WorkerConfig(model={"path": "./owner/name"}).model.path == "./owner/name"
