"""From an attempt's samples to a graded `Response`.

A failure never becomes a score: the attempt loses its samples and is counted, and too many in one step are an error.
A failed episode is counted and limited with the failed rewards.
"""

import asyncio
from collections.abc import Sequence, Set
from contextlib import ExitStack, closing
from statistics import fmean
from typing import Any, cast

from megatron_rl import InputError, Sample
from megatron_rl.rollout import Episode
from megatron_rl.trainer.batch import Response
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.data import PromptFile, Row
from megatron_rl.trainer.decoding import TurnDecoder
from megatron_rl.trainer.grader import Grader
from megatron_rl.trainer.reward_script import Failure, Outcome, checked
from megatron_rl.trainer.rewards import Attempt, RewardConfig
from megatron_rl.trainer.turns import model_turns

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
        self.has_reward = self._grader.name != "none" or config.rollout.function is not None

    def response(
        self, row: Row, start: Sample, result: list[Sample] | Failure, episode: Episode | None, stops: Set[int]
    ) -> Response:
        """`start` has the prompt and the group, and `stops` the tokens that end a turn."""
        group = cast(int, start.group)
        if isinstance(result, tuple):
            return Response(row=row, group=group, samples=[], failure=result)
        if episode and episode.has_overflowed:  # perhaps after its last sample was made
            result = [*result[:-1], result[-1].replace(extra={**result[-1].extra, "stopped": False})]
        samples = [
            sample.replace(
                teacher_prompt=start.teacher_prompt if sample.teacher_prompt is None else sample.teacher_prompt,
                group=group,
                extra={"stopped": True, "sft_weight": 0.0, **sample.extra},  # GKD imitates only ready-made ones
            )
            for sample in result
        ]
        turns = model_turns(result, episode.turns, stops) if episode else [result[0].response.tolist()]
        texts, stopped = self._decoder.decode(turns, result[0].prompt.tolist()), bool(samples[-1].extra["stopped"])
        tokens = sum(map(len, turns))
        return Response(row=row, group=group, samples=samples, turns=texts, generated_tokens=tokens, stopped=stopped)

    def grade(self, responses: Sequence[Response]) -> tuple[dict[str, float], list[str]]:
        """Grade a whole step and return its `account`. This stops as soon as too many attempts have failed."""
        waiting = self._settle_known(responses)
        self.account(responses)
        with closing(self._grader.grade([self._attempt(response) for response in waiting])) as outcomes:
            for index, outcome in outcomes:
                self._record(waiting[index], outcome)
                if waiting[index].failure:
                    self.account(responses)
        return self.account(responses)

    async def grade_group(self, responses: Sequence[Response]) -> None:
        """Record each reward or failure on its response. Many calls may run at once, and none blocks the loop."""
        waiting = self._settle_known(responses)
        futures = [asyncio.wrap_future(self._grader.submit(self._attempt(response))) for response in waiting]
        for response, outcome in zip(waiting, await asyncio.gather(*futures), strict=True):
            self._record(response, outcome)

    def account(self, responses: Sequence[Response]) -> tuple[dict[str, float], list[str]]:
        """Return the counts of a step's failures and its warnings, or raise if too many of its attempts failed."""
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
        if len(failed) / attempts > self._tolerance:
            raise InputError(f"{summary} so far, over reward.max_failed_fraction={self._tolerance:g}. {first}")
        return metrics, [f"{summary}, which are not trained on. {first}"]

    def _settle_known(self, responses: Sequence[Response]) -> list[Response]:
        """Record the rewards that episodes gave themselves, and return the responses that are left to grade."""
        waiting = []
        for response in responses:
            if own := [checked(sample.extra["reward"]) for sample in response.samples if "reward" in sample.extra]:
                numbers = [reward for reward in own if isinstance(reward, float)]
                if len(numbers) < len(own):
                    response.failure, response.samples = next(one for one in own if isinstance(one, tuple)), []
                else:  # a mean of equals may round
                    self._record(response, numbers[0] if len(set(numbers)) == 1 else fmean(numbers))
            elif response.samples and not response.is_ready_made and self._grader.name != "none":
                waiting.append(response)
        return waiting

    def _attempt(self, response: Response) -> Attempt:
        row, turns = response.row, tuple(response.turns) if len(response.turns) > 1 else ()
        return Attempt(
            text=response.text, turns=turns, stopped=bool(response.stopped), label=row.label, row=row.columns
        )

    def _record(self, response: Response, outcome: Outcome) -> None:
        """Give the attempt its reward, and the same to those of its samples that have none of their own."""
        if isinstance(outcome, tuple):
            response.failure, response.reward_failed, response.samples = outcome, True, []
            return
        response.reward = outcome
        response.samples = [
            sample.replace(extra={**sample.extra, "reward": float(sample.extra.get("reward", outcome))})
            for sample in response.samples
        ]
