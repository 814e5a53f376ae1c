"""The independent reference: transformers in fp32, one unpadded sample at a time, with formulas in plain torch."""

import tempfile

import torch
import transformers
from safetensors.torch import load_file

TOLERANCE = 1e-5


def as_served(model):
    """transformers gives MLA's latent norms an epsilon of 1e-6, and a server the config's, as tests/sglang shows."""
    for attention in [module for module in model.modules() if getattr(module, "kv_a_layernorm", None)]:
        for norm in filter(None, (attention.q_a_layernorm, attention.kv_a_layernorm)):
            norm.variance_epsilon = attention.config.rms_norm_eps
    return model.eval()


def load(path, fp64=False):
    """In a deep model, fp32's rounding in the reference itself would take much of the tolerance."""
    if fp64:  # the grouped experts have no such form
        options = {"dtype": torch.float64, "experts_implementation": "eager"}
        return as_served(transformers.AutoModelForCausalLM.from_pretrained(path, **options))
    if transformers.AutoConfig.from_pretrained(path).architectures[0].endswith("ForTokenClassification"):
        return as_served(transformers.AutoModelForTokenClassification.from_pretrained(path, dtype=torch.float32))
    return as_served(transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32))


def distribution(model, sample, temperature=1.0):
    """Log-probs over the vocabulary at each response position."""
    logits = model(torch.cat([sample.prompt, sample.response])[None]).logits[0]
    return (logits[len(sample.prompt) - 1 : -1] / temperature).log_softmax(-1)


def greedy(model, prompt, count, **options):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)[0, len(prompt) :]


def truncated(model, prompt, temperature=1.0, top_k=0, top_p=1.0):
    """The probabilities that `generate` draws the next token from."""
    options = {"do_sample": True, "temperature": temperature, "top_k": max(top_k, 0), "top_p": top_p}
    output = model.generate(
        torch.tensor([prompt]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **options
    )
    return output.scores[0][0].softmax(-1)


def assert_drawn_from(tokens, wanted):
    """Each token's count is within five deviations, and no other token is drawn."""
    counts, expected = torch.bincount(torch.tensor(tokens), minlength=len(wanted)), len(tokens) * wanted
    assert torch.equal(counts > 0, wanted > 0)
    assert ((counts - expected).abs() <= 5 * expected.sqrt()).all()


def chosen(logprobs, sample):
    return logprobs.gather(1, sample.response[:, None])[:, 0]


def mask_of(sample):
    return torch.ones(len(sample.response)) if sample.loss_mask is None else sample.loss_mask


def logprobs(model, samples, temperature=1.0):
    with torch.no_grad():
        return [chosen(distribution(model, sample, temperature), sample) * mask_of(sample) for sample in samples]


def clipped_surrogate(logprobs, sample, low=0.2, high=0.2):
    own = chosen(logprobs, sample)
    ratio = (own - (own.detach() if sample.old_logprobs is None else sample.old_logprobs)).exp()
    return torch.maximum(-ratio * sample.advantages, -ratio.clamp(1 - low, 1 + high) * sample.advantages)


def reduce(per_token, samples, reduction):
    sums = [(values * mask_of(sample)).sum() for values, sample in zip(per_token, samples, strict=True)]
    counts = [mask_of(sample).sum() for sample in samples]
    if reduction == "token_mean":
        return sum(sums) / sum(counts)
    if reduction == "sequence_mean":
        return sum(total / count.clamp(min=1) for total, count in zip(sums, counts, strict=True)) / len(samples)
    return sum(sums) / len(samples)


def as_checkpoint(model):
    """The weights as transformers itself names them on disk."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}


def gradient_of(path, objective, fp64=False):
    """Return the value of `objective(model)`, and its gradient under checkpoint names."""
    model = load(path, fp64)
    value = objective(model)
    value.backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for buffer in model.buffers():  # the routers' expert biases are frozen
        buffer.zero_()
    return value.item(), as_checkpoint(model)


def gradient(path, samples, token_loss=clipped_surrogate, reduction="token_mean", temperature=1.0, fp64=False):
    def objective(model):
        return reduce([token_loss(distribution(model, s, temperature), s) for s in samples], samples, reduction)

    return gradient_of(path, objective, fp64)


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).double().norm().item()


def assert_close(actual, expected, tolerance=TOLERANCE):
    """Each tensor is judged against its own size, so that a wrong small one cannot hide behind the large ones."""
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        assert actual[name].shape == want.shape, name
        error, size = (actual[name].double() - want.double()).norm(), want.double().norm()
        assert error <= tolerance * size, f"{name}: off by {error:.2e} of {size:.2e}"


def assert_logprobs_close(actual, expected):
    assert [(values.dtype, values.shape) for values in actual] == [(torch.float32, want.shape) for want in expected]
    torch.testing.assert_close(torch.cat(actual), torch.cat(expected), rtol=TOLERANCE, atol=0)
