import pytest

from audiotrain.text.phones import COMBINATIONS, Phone, PhoneTokenizer, phones_of


def symbols(text):
    return [phone.symbol for phone in phones_of(text)]


def test_marks_become_features_of_their_phones():
    assert phones_of("hˈiː")[1:-1] == [Phone("h"), Phone("i", stress=2, is_long=True)]
    assert symbols("tr̝i") == [".", "t", "r̝", "i", "."]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b", ".a b."),
        ("a, b", ".a,b."),
        ('"a" — b?!', ".a,b?"),
        ("...a; (b)", ".a,b."),
        ("a。b？", ".a.b?"),
        ("'", "."),
    ],
)
def test_there_is_one_pause_between_words_and_it_is_the_strongest_written(text, expected):
    assert "".join(symbols(text)) == expected


def test_every_phone_of_a_phrase_knows_how_it_ends_and_no_other_does():
    tokenizer = PhoneTokenizer(["a", "b"])
    told, asked = tokenizer.encode("a, ab."), tokenizer.encode("a, ab?")
    assert [one == other for one, other in zip(told, asked, strict=True)] == [True, True, True, False, False, False]


def test_a_new_letter_is_named_and_takes_its_base_letters_row():
    tokenizer = PhoneTokenizer(["a", "c"])
    assert tokenizer.unseen("ača, x") == ["č", "x"]
    rows = [packed // COMBINATIONS for packed in tokenizer.encode("čcx")[1:-1]]
    assert rows[0] == rows[1] != rows[2]
