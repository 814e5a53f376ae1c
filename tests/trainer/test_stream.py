"""The loop knows its rollouts only as a `RolloutStream`."""

from contextlib import nullcontext

from megatron_rl import MegatronWorker, Sample
from megatron_rl.trainer.batch import Batch, Response
from megatron_rl.trainer.data import DataConfig, PromptFile
from tests.support.runs import in_this_process, make_run_folder, train_here


def test_another_stream_is_trained_on_lends_the_engine_and_resumes(tmp_path, monkeypatch):
    class Counting:
        """Each group's prompt is the number of groups before it."""

        def __init__(self, sampler, host):
            self.engine, self.taken = host.engine, 0

        def take(self, *, version, steps_left):
            calls.append((version, steps_left))
            groups, self.taken = range(self.taken, self.taken + 2), self.taken + 2
            responses = [response(group, reward) for group in groups for reward in (0.0, 1.0)]
            return Batch(responses, {"tokens/generated": len(responses), "time/generate": 1.0}, [])

        def aside(self):
            return nullcontext(self.engine)

        def state(self):
            return {"taken": self.taken}

        def restore(self, state):
            self.taken = state["taken"]

    def response(group, reward):
        sample = Sample(prompt=[group], response=[7 + int(reward)], group=group, extra={"reward": reward})
        return Response(row=row, group=group, samples=[sample], reward=reward)

    def record(worker, samples, loss):
        trained.append([sample.prompt.item() for sample in samples])
        return train_step(worker, samples, loss)

    monkeypatch.chdir(make_run_folder(tmp_path))
    row, train_step = PromptFile(DataConfig(path="prompts.jsonl")).rows[0], MegatronWorker.train_step
    calls, trained = [], []
    monkeypatch.setattr("megatron_rl.trainer.loop.StepStream", Counting)
    monkeypatch.setattr(MegatronWorker, "train_step", record)
    options = ["reward={name: last_number, timeout: null}", "eval.data.path=prompts.jsonl", "checkpoint={}"]
    with in_this_process():
        train_here(*options, "steps=2")
        lines = train_here(*options, "steps=3")
    assert trained == [[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]
    assert calls == [(0, 2), (1, 1), (2, 1)]
    assert (lines[-1]["reward/mean"], lines[-1]["eval/seen/data/rows"]) == (0.5, 5)
