"""A grading process imports this, so it imports nothing slow."""


def small_numbers(attempt):
    """A reward that a tiny model can learn in a few steps."""
    return sum(word.isdigit() and int(word) < 10 for word in attempt.text.split()) / 4
