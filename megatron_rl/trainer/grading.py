"""From an attempt's samples to a graded `Response`.

A failure never becomes a score: the attempt loses its samples and is counted, and too many in one step are an error.
A failed episode is counted and limited with the failed rewards.
"""

import asyncio
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, cast

from megatron_rl import InputError, Sample
from megatron_rl.background import in_background
from megatron_rl.progress import counting, doing
from megatron_rl.rollout import Episode
from megatron_rl.trainer.batch import Response, mean_of
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile, Row
from megatron_rl.trainer.decoding import TurnDecoder
from megatron_rl.trainer.grader import Grader
from megatron_rl.trainer.reward_script import Failure, Outcome, checked
from megatron_rl.trainer.rewards import Attempt, RewardConfig
from megatron_rl.trainer.scores import RESERVED, LoggedNames, episode_extra, is_same, plain
from megatron_rl.trainer.turns import turn_spans

_FAILURES = {"error": "reward/errors", "timeout": "reward/timeouts", "not_a_number": "reward/not_numbers"}


class Grading:
    """Starts the grader, which `cleanup` stops.

    Args:
        shared: That of the training data, whose graders a held-out set uses if it has the same reward.
    """

    def __init__(
        self, config: RunConfig, data: PromptFile, tokenizer: Any, cleanup: ExitStack, shared: "Grading | None" = None
    ) -> None:
        self._graders: dict[tuple[RewardConfig, bool], Grader] = shared._graders if shared else {}
        reward, has_labels = config.reward if data.reads_labels else RewardConfig(name="none"), bool(data.label_key)
        if (key := (reward, has_labels or ":" in reward.name)) not in self._graders:
            self._graders[key] = cleanup.enter_context(Grader(reward, has_labels=has_labels))
        self._grader, self._tolerance, self._decoder = self._graders[key], reward.tolerance, TurnDecoder(tokenizer)
        self._names: LoggedNames = shared._names if shared else LoggedNames()
        self._keeps_failed = config.log.transcripts
        self.has_reward = self._grader.name != "none" or config.rollout.function is not None

    def response(
        self, row: Row, start: Sample, result: list[Sample] | Failure, episode: Episode | None, stops: Set[int]
    ) -> Response:
        """`start` has the prompt and the group, and `stops` the tokens that end a turn."""
        response = Response(row=row, group=cast(int, start.group), samples=[])
        if episode and isinstance(result, list) and start.teacher_prompt is not None:
            result = _teacher_failure(result, episode) or result
        if isinstance(result, tuple):
            response.failure = result
            if self._keeps_failed and episode and episode.turns:
                self._decode(response, episode.samples(), episode, stops)
            return response
        if episode and episode.has_overflowed:  # perhaps after its last sample was made
            result = [*result[:-1], result[-1].replace(extra={**result[-1].extra, "stopped": False})]
        response.generated_tokens = self._decode(response, result, episode, stops)
        response.stopped = bool(result[-1].extra.get("stopped", True))
        for sample in result:
            own = checked(sample.extra["reward"]) if "reward" in sample.extra else {}
            own = _without_clash(own, sample.extra)
            if isinstance(own, tuple):
                response.failure, response.samples = own, []
                return response
            teacher_prompt = start.teacher_prompt if sample.teacher_prompt is None else sample.teacher_prompt
            extra = {"stopped": True, "sft_weight": 0.0, **sample.extra, **own}  # GKD imitates only ready-made ones
            response.samples.append(sample.replace(teacher_prompt=teacher_prompt, group=response.group, extra=extra))
        response.extra = episode_extra(response.samples)
        response.logged = self._names.pick(response.extra)
        return response

    def _decode(self, response: Response, samples: list[Sample], episode: Episode | None, stops: Set[int]) -> int:
        """Decode the model's turns, and return their tokens' number. The rest is decoded only if it is asked for."""
        found = turn_spans(samples, episode.turns, stops) if episode else [(samples[0], 0, len(samples[0].response))]
        spans = [(sample.prompt.numpy(), sample.response.numpy(), start, end) for sample, start, end in found]
        turns = [tokens[start:end].tolist() for _, tokens, start, end in spans]
        response.turns = self._decoder.decode(turns, spans[0][0].tolist() if spans else [])
        response.conversation = partial(self._decoder.conversation, spans, response.turns)
        versions = [sample.weight_version for sample in samples if sample.weight_version is not None]
        response.weight_version = min(versions, default=None)
        return sum(map(len, turns))

    def grade(self, responses: Sequence[Response]) -> tuple[dict[str, float], list[str]]:
        """Grade a whole step and return its `account`. This stops as soon as too many attempts have failed."""
        waiting = self._settle_known(responses)
        self._count_failures(responses)
        graded = 0
        with (
            doing("Grading"),
            counting("responses", lambda: graded, len(waiting)),
            closing(self._grader.grade(map(self._attempt, waiting))) as outcomes,
        ):
            for index, outcome in outcomes:
                graded += 1
                self._record(waiting[index], outcome)
                if waiting[index].failure:
                    self._count_failures(responses)
        return self.account(responses)

    async def grade_group(self, responses: Sequence[Response]) -> None:
        """Record each reward or failure on its response. Many calls may run at once, and none blocks the loop."""
        waiting = self._settle_known(responses)
        attempts = await asyncio.wrap_future(in_background(lambda: list(map(self._attempt, waiting))))  # it decodes
        futures = [asyncio.wrap_future(self._grader.submit(attempt)) for attempt in attempts]
        for response, outcome in zip(waiting, await asyncio.gather(*futures), strict=True):
            self._record(response, outcome)

    def account(
        self, responses: Sequence[Response], *, earlier: Sequence[float] = ()
    ) -> tuple[dict[str, float], list[str]]:
        """Return the counts of a step's failures and its warnings, or raise if too many of its attempts failed.

        Args:
            earlier: The failures of each step before this one that shares the limit with it.
        """
        metrics, warnings = self._count_failures(responses, earlier)
        return metrics, warnings + self._names.warnings()

    def _count_failures(
        self, responses: Sequence[Response], earlier: Sequence[float] = ()
    ) -> tuple[dict[str, float], list[str]]:
        if not self.has_reward:
            return {}, []
        failed = [(response, response.failure) for response in responses if response.failure]
        metrics = {name: float(sum(one[0] == kind for _, one in failed)) for kind, name in _FAILURES.items()}
        if not failed:
            return metrics, []
        culprits = {f"reward {self._grader.name}" if one.reward_failed else "rollout function" for one, _ in failed}
        attempts = sum(not response.is_ready_made for response in responses)
        summary = f"The {' or the '.join(sorted(culprits))} failed on {len(failed)} of {attempts} attempts"
        first = f"First at {failed[0][0].row.where}: it {failed[0][1][1]}"
        share = (len(failed) + sum(earlier)) / (attempts * (1 + len(earlier)))
        if share > self._tolerance or len(failed) == attempts:
            before = f" and on {sum(earlier):g} in the {len(earlier)} steps before" if sum(earlier) else " so far"
            raise InputError(f"{summary}{before}, over reward.max_failed_fraction={self._tolerance:g}. {first}")
        return metrics, [f"{summary}, which are not trained on. {first}"]

    def _settle_known(self, responses: Sequence[Response]) -> list[Response]:
        """Record the rewards that episodes gave themselves, and return the responses that are left to grade."""
        waiting = []
        for response in responses:
            if own := [sample.extra["reward"] for sample in response.samples if "reward" in sample.extra]:
                self._record(response, {"reward": mean_of(own)})
            elif response.samples and not response.is_ready_made and self._grader.name != "none":
                waiting.append(response)
        return waiting

    def _attempt(self, response: Response) -> Attempt:
        row, turns = response.row, tuple(response.turns) if len(response.turns) > 1 else ()
        more: dict[str, Any] = {}
        if ":" in self._grader.name:  # the shipped rewards read neither
            more = {"conversation": response.conversation(), "extra": plain(response.extra)}
        return Attempt(
            text=response.text, turns=turns, stopped=bool(response.stopped), label=row.label, row=row.columns, **more
        )

    def _record(self, response: Response, outcome: Outcome) -> None:
        """Give the attempt its reward and components, and its samples too, unless they have their own."""
        outcome = _without_clash(outcome, {**response.extra, "stopped": response.stopped})
        if isinstance(outcome, tuple):
            response.failure, response.reward_failed, response.samples = outcome, True, []
            return
        response.reward = outcome["reward"]
        response.samples = [sample.replace(extra={**outcome, **sample.extra}) for sample in response.samples]
        components = {name: value for name, value in outcome.items() if name not in RESERVED}
        response.extra, response.logged = components | response.extra, self._names.pick(components) | response.logged


def _teacher_failure(samples: Sequence[Sample], episode: Episode) -> Failure | None:
    """A teacher that read the row's prompt in place of a sub-agent's or a summary would score another task."""
    prompts = {sample.prompt.numpy().tobytes() for sample in samples if sample.teacher_prompt is None}
    if len(prompts) > 1 and episode._served.tree.turns:
        return "error", (
            f"returned served samples with {len(prompts)} different prompts, and the row's teacher prompt can replace "
            "only one. Set teacher_prompt on the other samples."
        )
    return None


def _without_clash(outcome: Outcome, extra: Mapping[str, Any]) -> Outcome:
    """A component must not replace what a loss may read under that name. It may repeat it."""
    taken = {"sft_weight": 0.0, **extra}
    for name, value in outcome.items() if isinstance(outcome, dict) else ():
        if name != "reward" and name in taken and not is_same(value, taken[name]):
            return "error", f"gave {name!r:.60} another value than the sample's extra has. Give it another name."
    return outcome
