import pytest
import torch
import torch.distributed as dist

from megatron_rl.kernels.divergence import bucket_logprobs, exact_divergence, top_ids
from megatron_rl.kernels.head import Head
from megatron_rl.kernels.passes import jsd_terms
from tests.support.ranks import on_ranks

ONE = torch.ones(1, 1)


def head_of(logits, vocab_size=None, **options):
    """With a hidden state of 1, these are its logits."""
    weight = torch.as_tensor(logits, dtype=torch.float32)[:, None].requires_grad_()
    return Head(weight=weight, vocab_size=vocab_size or len(weight), temperature=1, chunk_tokens=4, **options)


def logs(*probabilities):
    return torch.tensor(probabilities).log()


@pytest.mark.parametrize(("beta", "wanted"), [(0, 0.2263), (0.1, 0.0207), (0.5, 0.0633), (0.9, 0.0265), (1, 0.3112)])
def test_beta_runs_from_the_forward_kl_to_the_reverse(beta, wanted):
    student, teacher = head_of(logs(0.6, 0.4)), head_of(logs(0.9, 0.1))
    divergence = exact_divergence(student, ONE, teacher, ONE, beta)
    divergence.sum().backward()
    assert divergence.item() == pytest.approx(wanted, abs=1e-4)
    assert student.weight.grad[0] < 0
    assert teacher.weight.grad is None


@pytest.mark.parametrize(("k", "wanted"), [(1, 0.0872), (3, 0.0920)])
def test_top_k_keeps_one_bucket_for_the_tail(k, wanted):
    student, teacher = head_of(logs(0.7, 0.2, 0.1)), head_of(logs(0.5, 0.3, 0.2))
    ids = top_ids(teacher, ONE, k)
    terms, _ = jsd_terms(bucket_logprobs(student, ONE, ids), bucket_logprobs(teacher, ONE, ids), 0)
    assert terms.sum().item() == pytest.approx(wanted, abs=1e-4)


def test_a_tail_too_small_for_fp32_subtraction_keeps_its_gradient():
    student = head_of([0, -40, -40])
    tail = bucket_logprobs(student, ONE, torch.tensor([[0]]))[0, 1]
    tail.backward()
    assert tail.item() == pytest.approx(-40 + 0.693147)
    assert student.weight.grad[:, 0].tolist() == pytest.approx([-1, 0.5, 0.5], abs=1e-5)


def test_shards_agree_on_global_ids_even_when_one_holds_only_padding():
    def run():
        rank, group = dist.get_rank(), dist.group.WORLD
        ids = top_ids(head_of([[0, 1], [5, 4]][rank], 4, group=group), ONE, 2)
        student, teacher = (head_of([logs(*p), [7, 7]][rank], 2, group=group) for p in ((0.6, 0.4), (0.9, 0.1)))
        divergence = exact_divergence(student, ONE, teacher, ONE, 0)
        buckets = bucket_logprobs(student, ONE, top_ids(teacher, ONE, 1))
        (divergence.sum() + buckets[0, 1]).backward()
        return ids.tolist(), [divergence.item(), *buckets.exp()[0].tolist()], student.weight.grad[:, 0].tolist()

    for (ids, values, grad), wanted in zip(on_ranks(2, run), ([-0.3 - 0.6, 0.3 + 0.6], [0, 0]), strict=True):
        assert (ids, values, grad) == ([[2, 3]], pytest.approx([0.2263, 0.6, 0.4], abs=1e-4), pytest.approx(wanted))


def test_the_bf16_path_of_cuda_gives_fp32_results_of_the_right_shapes():
    """Its products have no CPU kernel, so meta tensors check all but the numbers."""
    hidden, weight = (
        torch.empty(rows, 8, dtype=torch.bfloat16, device="meta", requires_grad=True) for rows in (10, 50)
    )
    head = Head(weight=weight, vocab_size=47, temperature=0.7, chunk_tokens=4)
    ids = top_ids(head, hidden, 3)
    outputs = [
        *head.scores(hidden, ids),
        exact_divergence(head, hidden, head, hidden, 0.5),
        bucket_logprobs(head, hidden, ids),
    ]
    assert [(tuple(x.shape), x.dtype) for x in outputs] == [
        (s, torch.float32) for s in ((10, 3), (10,), (10,), (10, 4))
    ]
    sum(output.sum() for output in outputs).backward()
    assert (hidden.grad.dtype, weight.grad.shape) == (torch.bfloat16, weight.shape)
