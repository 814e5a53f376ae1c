"""Turn a call into requests. Everything is checked first: an id outside the vocabulary kills a server."""

from collections.abc import Callable, Sequence

from megatron_rl.errors import InputError
from megatron_rl.rollout.base import Truncation, check_request
from megatron_rl.rollout.sglang.drafts import Draft
from megatron_rl.rollout.sglang.drawing import Drawing, Settings, Weights
from megatron_rl.rollout.sglang.flags import check_records_routes
from megatron_rl.rollout.sglang.replicas import Replicas
from megatron_rl.rollout.sglang.served_model import ServedModel
from megatron_rl.rollout.stops import Stop, StopStrings, check_stop

MIN_TEMPERATURE = 1e-6  # below it SGLang takes the likeliest token, and reports log-probs at temperature 1


class Asks:
    def __init__(self, model: ServedModel, replicas: Replicas, weights: Callable[[], Weights]) -> None:
        self._model, self._replicas, self._weights = model, replicas, weights
        self._stop_strings = StopStrings(model.path)

    def make(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        *,
        context_tokens: int,
        max_new_tokens: int | Sequence[int],
        temperature: float,
        stop_token_ids: Sequence[int],
        stop: Stop = None,
        return_routes: bool = False,
        truncation: Truncation | None = None,
        known_routes: int = 0,
    ) -> list[Drawing]:
        vocab_size, servers = self._model.text_config.vocab_size, self._replicas.servers
        stops = list(map(int, stop_token_ids))
        limits = check_request(prompts, vocab_size, count, max_new_tokens, temperature)
        if temperature < MIN_TEMPERATURE or not all(0 <= token < vocab_size for token in stops):
            raise InputError(f"temperature must be at least {MIN_TEMPERATURE}, and stop_token_ids below {vocab_size}.")
        for server in servers if return_routes else ():
            check_records_routes(server.facts, server.url)
        routes = self._model.routes_shape if return_routes else None
        if return_routes and routes is None:
            raise InputError("Routes were asked for, but the model has no experts.")
        settings = Settings(
            temperature=temperature,
            truncation=truncation,
            stop_token_ids=stops,
            ending_tokens={*stops, *self._model.stop_token_ids} if stops else set(),
            stop=check_stop(stop),
            return_routes=bool(return_routes),
            weights=self._weights,
            decode=self._replicas.decoders.read,
        )
        new_matcher, longest, asks = self._stop_strings.matchers(stop), context_tokens - 1, []
        # A request has one seed, so samples that need their own each take a request.
        requests, each_draws = (count, 1) if any(server.needs_seeds for server in servers) else (1, count)
        for index, prompt in enumerate(list(map(int, prompt)) for prompt in prompts):
            if len(prompt) > longest:
                raise InputError(f"prompts[{index}] has {len(prompt)} tokens, but the servers take at most {longest}.")
            for _ in range(requests):
                drafts = [Draft(prompt, new_matcher, routes, known_routes) for _ in range(each_draws)]
                asks.append(Drawing(drafts, min(limits[index], context_tokens - len(prompt)), settings))
        return asks
