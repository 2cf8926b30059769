from logparity_contract.vocabulary import Vocabulary

VOCABULARY = Vocabulary([b"<end>", b" a", None, b"b"], [0], size=6, dummy_space=True)


def test_literals_are_empty_for_padding_and_for_ids_outside_the_vocabulary():
    assert VOCABULARY.literals([3, 0, 2, 4, 5, 6, -1, -4, 1]) == [b"b", b"<end>", b"", b"", b"", b"", b"", b"", b" a"]


def test_padding_that_is_found_later_is_empty_too():
    assert VOCABULARY.join([1, 3, 1]) == b"ab a"
    assert VOCABULARY.with_padding({3}).join([1, 3, 1]) == b"a a"
