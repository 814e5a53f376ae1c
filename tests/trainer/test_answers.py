"""The shipped rewards grade the whole of the last answer after the reasoning, against a label in any storage."""

import json
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from megatron_rl.trainer.attempts import label_fault
from megatron_rl.trainer.rewards import Attempt, label_number, last_number, math

pytestmark = pytest.mark.timeout(60)
both = pytest.mark.parametrize("reward", [math, last_number])

MARKS = [
    *(r"So $\boxed{@}$.", r"\[ \boxed {@} \]", r"\fbox{@}", r"$$\boxed{\boxed{@}}$$", r"\(x = \boxed{\mathbf{@}}\)"),
    *("<answer>@</answer>", "<answer>\n$@$\n</answer>", "<answer>It is @.</answer>", r"<answer>\boxed{@}</answer>"),
    *("<|begin_of_box|>@<|end_of_box|>", "It is **@**.", "**@**", "That makes **$@$** in all."),
    *("Answer: @", "ANSWER: $@$", "**Answer:** @", "**Answer**: @.", "**Final answer: @**", "Final Answer: **@**"),
    *("The answer is @.", r"So the final answer is \(@\). I hope it is correct.", "The answer is: @", "答案\uff1a@。"),
    *("### Final Answer\n\n@", "Answer:\n\\[\n@\n\\]", "**Final Answer**\n@", "#### @", '{"answer": "@"}'),
]
WORKING = ["", "To check the answer: 3*14 = 42, and one more.\n\n", "#### Step 1\nWe pay $7 and $9.\n\n"]
WORKING += ["The final answer is $\\boxed{77}$. Wait, I dropped a term.\n", "**Step 2:** that is **77** so far.\n"]
AFTERWORDS = ["", "\n", "\n\n**Note**: it took 6 steps.", "\n\n**Check 2**\nIt holds, and the answer is correct."]
REASONING = [
    *[("", ""), ("<think>", "</think>"), ("", "</think>\n\n"), ("[THINK]", "[/THINK]"), ("◁think▷", "◁/think▷")],
    *[("<seed:think>", "</seed:think>"), ("<reasoning>", "</reasoning>"), ("<|channel>thought\n", "<channel|>")],
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel|>analysis<|message|>", "assistant<|channel|>final<|message|>"),
]


def grade(reward, text, label, **options):
    return reward(Attempt(text=text, label=label, row={}, **{"stopped": True} | options))


def spelled(draw):
    """Return a number, a way to write it, and the numbers that a reader of only a part would take it for."""
    kind, top, bottom = draw.randrange(4), draw.choice([1, 3, 7]), draw.choice([8, 16, 20])
    if kind == 0:
        value = draw.randrange(1001, 10**8)
        text = f"{value:,}".replace(",", draw.choice(["", ",", "{,}", r",\!", r"\,", " ", "\u202f", "\u00a0", "'"]))
        parts = [value % 1000, value // 1000]
    elif kind == 1:
        whole = draw.choice([0, 2, 31])
        forms = [r"\frac{%d}{%d}", r"\dfrac{%d}{%d}", r"\tfrac {%d} {%d}", " %d/%d", " %d\u2044%d"]
        text = (f"{whole or ''}" + draw.choice(forms) % (top, bottom)).strip()
        value, parts = whole + Fraction(top, bottom), [top, bottom, whole]
    elif kind == 2:
        power = draw.choice([-7, -3, 4, 12])
        forms = ["%se%d", "%sE%+03d", r"%s \times 10^{%d}", r"%s\cdot10^{%d}", "%s x 10^%d", "%s \u00d7 10^(%d)"]
        text, value = draw.choice(forms) % ("2.5", power), Fraction(5, 2) * Fraction(10) ** power
        parts = [2.5, 10, power]
    else:
        value = draw.randrange(100, 1000)
        wide = "".join(chr(0xFF10 + int(digit)) for digit in str(value))
        forms = [
            "0%d",
            "%d.00",
            r"\$%d",
            "€%d",
            r"%d\%%",
            r"%d^\circ",
            "%d°",
            "%d cm²",
            r"%d \text{ km/h}",
            "%d apples",
        ]
        text, parts = draw.choice([wide, *(form % value for form in forms)]), [2, value % 100]
    if draw.random() < 0.3:
        return -value, draw.choice("-\u2212\u2013") + text, [value, *parts]
    return value, text, [-value, *parts]


def stored(value, draw):
    number, other = float(value), 987654321
    exact = f"{Decimal(repr(number)):f}"
    labels = [
        number,
        exact,
        f"{number:.14e}",
        Decimal(exact),
        f"So 1 + 2.\n#### {exact}",
        rf"It is $\boxed{{{exact}}}$.",
    ]
    labels += [[number], [other, exact], (exact,), np.array([other, number]), json.dumps([number])]
    labels += [json.dumps([str(other), exact]), str([exact, "987654321"]), str(np.array([exact, "987654321"]))]
    if len(exact.strip("-0.").replace(".", "")) < 6 and abs(number) < 1e7:
        labels += [np.float32(number), float(np.float32(number)), json.dumps([float(np.float32(number))])]
    return draw.choice(labels)


@both
@pytest.mark.parametrize("seed", range(2))
def test_any_mark_spelling_reasoning_and_storage(reward, seed):
    draw = random.Random(seed)
    for _ in range(250):
        value, answer, parts = spelled(draw)
        mark, (opens, closes) = draw.choice(MARKS), draw.choice(REASONING)
        if "$@$" in mark:
            answer = answer.replace(" apples", r"\text{ apples}")
        reply = draw.choice(WORKING) + mark.replace("@", answer) + draw.choice(AFTERWORDS)
        text, label = (opens + r"Perhaps \boxed{55}." + closes if closes else "") + reply, stored(value, draw)
        assert label_fault(reward.__name__, label) is None
        assert grade(reward, text, label) == 1, (text, label)
        assert grade(reward, text, label, stopped=False) == 0
        for wrong in {*parts, value + 1, value * 10, 55, 77, 42, 6} - {value}:
            assert grade(reward, text, stored(wrong, draw)) == 0, (text, wrong)
        if opens:
            assert grade(reward, opens + reply, label) == grade(reward, opens + reply + closes, label) == 0, reply


@both
@pytest.mark.parametrize("mark", [*MARKS, "It is @."])
def test_a_hedge_earns_nothing(reward, mark):
    for hedge in ["17 or 18", "17, 18", "17 and 18", "(17, 18)", "17 (or maybe 18)", r"17 \text{ or 18}", "17/18"]:
        text = mark.replace("@", hedge)
        assert [grade(reward, text, label) for label in (17, 18)] == [0, 0], text


@both
@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"I get \boxed{1}. Wait, I dropped a term, so it is \boxed{2}.", 2, [1]),
        (r"\boxed{1}, or rather \boxed{2}", 2, [1]),
        (r"\boxed{1}. No, it is **2** after all.", 2, [1]),
        ("\\boxed{18}\n\nThis uses **9** eggs.", 18, [9]),
        ("\\boxed{42}\n\nCheck: 42 / 6 = **7**.", 42, [7]),
        ("\\boxed{42}\n\n**2. A second way**\n#### 3. Done\n#### 4. Summary", 42, [2, 3, 4]),
        (r"\boxed{42}. The answer is divisible by 3.", 42, [3]),
        (r"So $2x = 4$, or $x = \boxed{2}$.", 2, [4]),
        (r"It takes 90 minutes, or $\boxed{1.5}$ hours.", 1.5, [90]),
        (r"$\boxed 5$ in 2 steps", 5, [2]),
        (r"\boxed{\textbf{(B) } 12}", 12, []),
        (r"\boxed{\text{Answer: } 12}", 12, []),
        ("<answer>1</answer> Sorry. <answer>2</answer>", 2, [1]),
        ("12 and 29 <answer>41", 41, [29]),
        ("She has **5** apples.\nShe buys 3, so she has 8.", 8, [5, 3]),
        ("She has **8** apples (5 + 3).", 8, [5, 3]),
        ("Answer: She has 16 eggs. She eats 3, so 13 are left.", 13, [16, 3]),
        ("Answer:\n1. Add 2 and 3.\n2. That gives 5.", 5, [1]),
        ("Answer: She has 18 apples after 3 days.", 18, [3]),
        ("Answer: Janet makes $18 by selling 9 eggs.", 18, [9]),
        ("**Answer:** She has 18 apples left after giving 4 to Tom.", 18, [4]),
        ("<answer>It takes 3 bolts to make 1 robe.</answer>", 3, [1]),
        ("Answer: 380 points / 4 tests = 95 points each", 95, [380, 4]),
        ("Answer: We divide by 8 to get r = 4.", 4, [8]),
        ("Answer: The cost of 5 books is $60.", 60, [5]),
        ("Answer: She has 18, which is 3 more than Tom.", 18, [3]),
        ("Answer: She sells 9 eggs at $2, so she makes $18.", 18, [9, 2]),
        ("Answer: She sells 9 eggs and makes **$18**.", 18, [9]),
        ("Answer: She sells 9 eggs for 9 * 2 = 18 dollars.", 18, [9]),
        (r"Answer: She sells 9 eggs and makes \boxed{18}.", 18, [9]),
        ("Answer: She makes $18.\nThat took **3 steps**.", 18, [3]),
        ("\\boxed{17}\nAnswer: She has 18 apples.", 18, [17]),
        ("She makes **$18** by selling **9** eggs.", 18, [9]),
        (r"The total is $\boxed{18}$ for **9 eggs**.", 18, [9]),
        ("\\boxed{18}\n\nConfidence: **95%**", 18, [95]),
        ("It is **18**.\n\n**Confidence:** 95%", 18, [95]),
        ("\\boxed{18}\nThis actually took **3 steps**.", 18, [3]),
        ("\\boxed{18}\nA common mistake gives **20**.", 18, [20]),
        ("\\boxed{18}\n\nIf she had sold 10 eggs, the answer would be 20.", 18, [20]),
        ("Answer: 18\nThe answer is 0 when there are no eggs.", 18, [0]),
        ("We have **5** eggs. The answer would be 18.", 18, [5]),
        ("\\boxed{18}\nWait, let me check: she has **9** eggs.", 18, [9]),
        ("Answer: She has 18 apples (9 red, 9 green).", 18, [9]),
        (r"\boxed{\text{Rs. } 18}", 18, []),
        (r"\boxed{18^{\text{th}}}", 18, []),
        ("If she sells 9 eggs, the answer is 18.", 18, [9]),
        (r"\boxed{17}. Wait, the answer would be 18.", 18, [17]),
        ("<answer>18</answer>\n<reasoning>9*2=18, not 20 = 10*2</reasoning>", 18, [20]),
        (r"<think>1</think>\boxed{2}<think>\boxed{3}</think>", 2, [1, 3]),
        (r"\boxed{12 \text{ t-shirts}}", 12, []),
        ("The answer is 12 T-shirts.", 12, []),
        (r"\boxed{25 \text{ cm squared}}", 25, [625]),
        (r"\boxed{5\,\mathrm{A}}", "5 cm", []),
        ("It is 500m.", r"500 \text{ m}", []),
        (r"\boxed{$18$}", "The total is $18$.", []),
        (r"\boxed{2.7}", "2.70000005", ["2.70000006"]),
        ("0.3", "0.30000001", ["0.30000002"]),
        ("Answer:\n- 18", 18, [-18]),
        ("The answer is 18 because 9 * 2 makes that, in 1 step.", 18, [9, 1]),
        ("The answer is 18 (9 * 2).", 18, [9, 2]),
        ("It is 18, not 17.", 18, [17]),
        ("It is 18 m^2.", 18, [2]),
        ("So 5 is the value of $x$.", 5, []),
        ("It costs $5 now and $18 later.", 18, [5]),
        ("It is 9*2 = $<<9*2=18>>18!", 18, [2]),
        (r"\boxed{6} and again \boxed{6}, \boxed{6}", 6, []),
        (r"$\boxed{50}\%$", 0.5, [5]),
        (r"\boxed{6\text{ cm}^2}", 6, [2, 36]),
        (r"It is $\mathbf{6}$, from 5 cases.", 6, [5]),
        (r"\[ \text{Answer: } 6 \]", 6, []),
        (r"\[\begin{aligned} x &= 5 \\ y &= 6 \end{aligned}\]", 6, [5]),
        ("Answer: x = 6\nSo it took 5 steps.", 6, [5]),
        ("| 5 | 6 |", 6, [5]),
        ("It is .5", "$.5$", [5]),
        ("It is 2½ cups", 2.5, [2, 0.5, 10.5]),
        ("It is negative 5.", -5, [5]),
        ("It is 3\u00d710⁻⁴", 3e-4, [3, 4, -4]),
        ("It is $1.8 million.", 1_800_000, [1.8]),
        ("It is 1,00,000", 100_000, [0]),
        (r"\boxed{3{,}5}", 3.5, [35, 5]),
        (r"\boxed{\frac12}", 0.5, [12, 2]),
        (r"\boxed{{3 \over 4}}", 0.75, [4]),
        (r"\boxed{\frac{-3}{4}}", "-3/4", [0.75]),
        ("Answer: 1/2 or 0.5", r"\frac{1}{2}", [2]),
        ("Answer: 12.5%", 0.125, ["0.125%", 1250]),
        (r"\boxed{\frac{1}{3} \approx 0.33}", "1/3", [3]),
        (r"\boxed{17 \approx 18}", 18, [17]),
        ("0.333333", "1/3", [0.33, 0.3333331]),
        ("1/3", 1 / 3, [0.33, "333334/1000001"]),
        ("2.7", 2.7000000477, [2.7000001, 2.70001]),
        ("0.3", 0.1 + 0.2, []),
        ("1e20", float(np.float32(1e20)), [10**20 + 1]),
        ("12345678901234567891", "12345678901234567891", [12345678901234567890]),
        ("答案是18个。共3步", 18, [3]),
    ],
)
def test_the_last_answer_is_graded(reward, text, right, wrong):
    assert [grade(reward, text, label) for label in (right, *wrong)] == [1] + [0] * len(wrong)


@both
@pytest.mark.parametrize(
    "text",
    [
        *(
            r"\boxed{2} or \boxed{3}",
            r"$\boxed{2}$ and $\boxed{3}$",
            r"x = \boxed{2} or x = \boxed{3}",
            r"\boxed{2} or 3",
        ),
        *("<answer>2</answer> or <answer>3</answer>", "<answer>2\n3</answer>", "**2** or **3**", "Answer: 2. Or 3."),
        *("Answer: 2 apples or 3 apples", "Answer: 2 hours and 3 minutes", "Answer: x = 2, y = 3", "Answer: 2-3"),
        *(r"\boxed{2 \text{ or maybe } 3 \text{ cm}}", r"\boxed{2 3}", r"\boxed{2 \pm 3}", "The answer is not 2."),
        *(r"It is 2\sqrt{3}", "It is 2√3", "It is 2^3", "It is 2:3", "It is 2x", "It is 3π", r"\boxed{2t}", "x < 3"),
        *(r"\boxed{3!}", r"\boxed{x \ne 3}", "Answer: 3 squared", r"\boxed{3/0}", r"\boxed{2.0000001}", "2 + 3"),
        *("Answer: 2 cats, 3 cats", "Answer: 2, but it could also be 3", "Answer: 2 out of 3"),
        *(r"2 \boxed{}", r"\boxed{2} \boxed{3", "2 <answer></answer>", "It is 2.\nFinal answer: I do not know."),
        *(r"\boxed{2}<think>or 3", "Take 2.<think>3</think>", r"\boxed{\frac{1}{2} + \frac{3}{2}}"),
        *("Answer: She sells 2 eggs and makes $3.", "Answer: 2 books cost $3.", "<answer>She sells 2 for $3.</answer>"),
        *(r"\boxed{2pq}", r"\boxed{2m}", r"\boxed{3 R^2}", r"\boxed{2mgh}", r"\boxed{2\mathbf{v}}", r"\boxed{2\mu}"),
    ],
)
def test_a_part_of_an_answer_earns_nothing(reward, text):
    assert [grade(reward, text, label) for label in (2, 3)] == [0, 0]


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (r"2\sqrt{3}", [r"\sqrt{12}", "2√3", r"2 \sqrt{3} \text{ cm}", r"2\sqrt{3} \approx 3.46"], ["2", r"\sqrt{3}"]),
        (r"\frac{\pi}{2}", ["π/2", r"\dfrac{\pi}{2}"], [r"\pi", r"\frac{\pi}{2} \text{ or 3}"]),
        ("$(x+1)^2$", ["x^2 + 2x + 1", "x² + 2x + 1"], ["1", "x^2 + 2x"]),
        ("(1, 2)", ["(1,2)", r"\left( 1, 2 \right)"], ["2", "(2, 1)"]),
        ("[0, 1]", ["[0,1]"], ["0", "1", "(0, 1)"]),
        ("[3, 1, 2]", ["[3,1,2]"], ["3", "2"]),
        ("$1$ or $2$", ["2, 1", "1 or 2"], ["1", "1, 2, 3"]),
        ("2t", ["2 t"], ["2", "2c"]),
        (r"\frac{1}{2}mv^2", [r"\frac{m v^2}{2}"], [r"\frac12", r"\frac{1}{2}mv"]),
        ("2mg", ["2gm"], ["2gh", "2"]),
        ("4 R^2", ["4R^{2}"], ["4"]),
        ("3 s", ["3s"], ["3", "3 h"]),
        (r"\sqrt{2}\mathbf{a}", [r"\sqrt{2} a"], [r"\sqrt{2}"]),
        ("(2,100)", ["(2, 100)"], ["2100"]),
        (1200, ["1,200"], ["(1,200)", "[1,200]"]),
        ("1.2", ["6/5"], ["1,2"]),
        ("[0, 0.01]", ["[0, 1/100]"], ["0", "0.01"]),
        ("1011_2", ["1011_{2}"], ["1011_3"]),
        (r"3 \text{ p.m.}", [r"3 \text{ PM}"], [r"3 \text{ AM}"]),
        ("all multiples of $3$", [], ["3"]),
        (8, ["2^3", r"\sqrt{64}"], ["2^4", "5 + 3"]),
        ("B", ["B", "(B)"], ["C", "B or C"]),
        (r"\text{Yes}", ["yes", "Yes"], ["No", "yes or no"]),
        (json.dumps([r"\frac{1}{3}", "[0, 1]"]), ["1/3", "[0, 1]"], ["1"]),
    ],
)
def test_math_takes_formulas_and_words_in_any_mark(label, right, wrong):
    for mark in (r"So \boxed{@}.", "<answer>@</answer>", "Answer: @", "The answer is $@$.", "It is **@**."):
        scores = [grade(math, "From 5 and 6.\n" + mark.replace("@", answer), label) for answer in (*right, *wrong)]
        assert scores == [1] * len(right) + [0] * len(wrong), mark


@pytest.mark.parametrize("label", ["$2^{9}$", "$1$,$2$", "[1, 1]", "$f(x)=x$ for all $x>0$", r"\(n\) is odd", "1,2"])
def test_a_label_that_is_echoed_in_a_box_is_right(label):
    assert grade(math, rf"So 3. \boxed{{{label}}}", label) == 1


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        ("B", ["(B) 12", "B) 12", "B: twelve"], ["(C) 12", "(B) 12 or (C) 13", "(B) (C)"]),
        ("yes", ["Yes, it is prime.", "Yes, 7 is prime."], ["No, it is not.", "Yes, or no", "Yes, no"]),
    ],
)
def test_a_choice_may_come_with_its_wording(label, right, wrong):
    for mark in ("Answer: @", "The answer is @", r"\boxed{\text{@}}", "<answer>@</answer>"):
        scores = [grade(math, mark.replace("@", answer), label) for answer in (*right, *wrong)]
        assert scores == [1] * len(right) + [0] * len(wrong), mark


def test_a_word_is_an_answer_and_a_remark_is_none():
    texts = ["Yes.", "Answer: Yes\n**Thanks**", "\\boxed{yes}\n#### Reasons\n**Note**", "It is $yes$, I think."]
    texts += [r"\boxed{no}. Wait, the answer is yes.", r"\boxed{yes}, so the answer is clear."]
    texts += ["Final answer: The answer is yes.", "**Yes**, 7 is prime.", "Answer: Let me see. It is **yes**."]
    for text in texts:
        assert [grade(math, text, label) for label in ("yes", "no")] == [1, 0], text
    assert grade(math, "", "yes", turns=("Answer: yes", "Done.")) == 1


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        ("1:2:3", "1 : 2 : 3", "1:3:2"),
        ("2:15", "2:15", "4:30"),
        ("live", "Live", "evil"),
        (r"\frac{1}{3}", r"0.\overline{3}", r"0.\overline{30}"),
        (r"-1.1\overline{6}", r"-\frac76", "-1.16"),
    ],
)
def test_ratios_words_and_repeating_decimals_are_read_as_written(label, right, wrong):
    attempts = [Attempt(text=rf"\boxed{{{text}}}", stopped=True, label=label, row={}) for text in (right, wrong)]
    assert list(map(math, attempts)) == [1, 0]


def test_several_boxes_are_one_answer():
    for text in (r"$\boxed{1}$ and $\boxed{2}$", r"\[ x_1 = \boxed{1} \quad \text{and} \quad x_2 = \boxed{2} \]"):
        assert [grade(math, text, label) for label in ("2, 1", 1, 2)] == [1, 0, 0]


@both
@pytest.mark.parametrize(
    "label",
    [
        *([0.5, 3], '["1/2", 3]', "['0.5', '3']", "['0.5' '3']", "[0.5 3. ]", r'["\frac{1}{2}", "\u0033"]'),
        *("[np.float64(0.5), np.int64(3)]", "array(['0.5', '3'], dtype=object)", "[Decimal('0.5'), Decimal('3')]"),
    ],
)
def test_a_list_accepts_each_entry_in_any_storage(reward, label):
    assert [grade(reward, text, label) for text in ("0.5", "3", "0.53", "0.5 or 3")] == [1, 1, 0, 0]


def test_bare_numbers_in_brackets_are_a_list_only_where_they_cannot_be_an_interval():
    assert [grade(reward, "2", "[1, 2]") for reward in (math, last_number)] == [0, 1]
    assert grade(math, "42", "[42, 42.0]") == 1


def test_label_number():
    labels = [2.700000047683716, "1e-05", '["42"]', "a\n#### 2,125", 4294967296.0, 0.1234567891, "x", [1, 2], None]
    numbers = ["2.7", "0.00001", "42", "2125", "4294967296", "0.1234567891"]
    assert list(map(label_number, labels)) == [*map(Decimal, numbers), None, None, None]


def test_label_faults():
    for label in [None, [], "[]", [1, ""], '["1", null]', {}, b"1", "n/a", r"\boxed{}", "1 ####", np.inf, "1" * 1001]:
        assert all("needs a" in label_fault(reward, label) for reward in ("auto", "math", "last_number")), label
        assert label_fault("none", label) is label_fault("mine:reward", label) is None
    for label in ["x + 1", [1, "x"], "(1, 2)", "(1,200)", "2mg", True]:
        assert label_fault("math", label) is None
        assert label_fault("last_number", label) == "the reward last_number needs a number as the label"
    assert label_fault("auto", True)


@pytest.mark.parametrize(
    "piece",
    [
        "1",
        "1,",
        "1 or ",
        " ",
        "\n",
        "(",
        "$",
        "$a b ",
        r"\(",
        r"\boxed{",
        r"\text{",
        "**a ",
        "<answer>",
        "answer is ",
        "**1** ",
        "Wait ",
    ],
)
def test_a_degenerate_response_ends_and_earns_nothing(piece):
    text = piece * (100_000 // len(piece))
    assert grade(math, text, 7) == grade(last_number, "Answer: " + text, 7) == 0
