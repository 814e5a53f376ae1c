import pytest

from megatron_rl.patching import patched


class Parent:
    inherited = 1


class Child(Parent):
    @staticmethod
    def own():
        return 2


def test_own_inherited_and_created_names_are_as_before_even_after_an_error():
    before = dict(vars(Child))
    with pytest.raises(KeyError), patched(Child, create=True, inherited=3, own=4, new=5):
        raise KeyError(seen := (Child.inherited, Child.own, Child.new))
    assert seen == (3, 4, 5)
    assert dict(vars(Child)) == before


def test_a_name_that_a_dependency_has_dropped_is_refused():
    with pytest.raises(AttributeError, match="has no 'renamed'"), patched(Child, inherited=3, renamed=4):
        pass
    assert Child.inherited == 1
