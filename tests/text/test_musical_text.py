import pytest

from audiotrain.text.captions import meter_in_caption, parse_meter, tempo_in_caption
from audiotrain.text.chords import parse_chords
from audiotrain.utils.errors import UserError

C, D, E, F, G, A, B = 0, 2, 4, 5, 7, 9, 11


@pytest.mark.parametrize(
    ("caption", "bpm"),
    [
        ("house, 124 bpm", 124),
        ("124BPM house", 124),
        ("a 124-bpm groove", 124),
        ("loop_124bpm_Am", 124),
        ("house, 120-128 bpm", 128),
        ("BPM: 92.5", 92.5),
        ("92,5 bpm", 92.5),
        ("drums, 808, 140 bpm", 140),
        ("bpm 100, 909 drums", 100),
        ("a tempo of 88", 88),
        ("♩ = 72", 72),
        ("96 beats per minute", 96),
        ("up-tempo 80s pop", None),
        ("mid tempo 90's rock", None),
        ("1000 bpm", None),
        ("0 bpm", None),
        ("808 drums", None),
    ],
)
def test_a_tempo_is_read_as_people_write_it(caption, bpm):
    assert tempo_in_caption(caption) == bpm


@pytest.mark.parametrize(
    ("caption", "meter"),
    [("a waltz in 3/4", (3, 4)), ("6/8 jig", (6, 8)), ("1/8 hats", None), ("3/8 note delay", None), ("3/4/2020", None)],
)
def test_a_meter_is_read_from_a_caption(caption, meter):
    assert meter_in_caption(caption) == meter


def test_a_meter_is_a_time_signature_or_a_number_of_beats():
    assert [parse_meter(value).quarters for value in (3, (3, 4), "3", " 3 / 4", "6/8", "7/8", "2/2")] == [3] * 5 + [
        3.5,
        4,
    ]
    for wrong in (0, -4, 3.5, "waltz", "4/3", "", True, "99/4"):
        with pytest.raises(UserError, match="time signature"):
            parse_meter(wrong)


@pytest.mark.parametrize(
    "text", ["Am F C G", "Am, F, C, G", "Am-F-C-G", "Am – F – C – G", "| Am | F | C | G |", "amin Fmaj c G\n"]
)
def test_a_progression_is_read_as_people_write_it(text):
    assert parse_chords(text) == (((A, C, E),), ((F, A, C),), ((C, E, G),), ((G, B, D),))


@pytest.mark.parametrize(
    ("symbol", "notes"),
    [
        ("G7", (G, B, D, F)),
        ("Cmaj7", (C, E, G, B)),
        ("CM7", (C, E, G, B)),
        ("Dm7", (D, F, A, C)),
        ("D-7", (D, F, A, C)),
        ("Bm7b5", (B, D, F, A)),
        ("Bdim", (B, D, F)),
        ("Bb", (B - 1, D, F)),
        ("B♭m", (B - 1, D - 1, F)),
        ("F#m", (F + 1, A, C + 1)),
        ("Gsus4", (G, C, D)),
        ("Cadd9", (C, E, G)),
        ("Amadd9", (A, C, E)),
        ("E5", (E, B)),
        ("C6", (C, E, G, A)),
        ("C/E", (E, C, G)),
        ("Caug", (C, E, G + 1)),
        ("Am(maj7)", (A, C, E, G + 1)),
    ],
)
def test_a_chord_has_its_notes(symbol, notes):
    assert parse_chords(symbol) == ((notes,),)


def test_bar_lines_put_several_chords_in_a_bar_and_a_percent_sign_repeats():
    bars = parse_chords("|: Dm G7 | C | % :|")
    assert [[chord[0] for chord in bar] for bar in bars] == [[D, G], [C], [C]]
    assert [chord[0] for chord in parse_chords("| Am / / G |")[0]] == [A, A, A, G]


@pytest.mark.parametrize(("text", "named"), [("Am X", "'X'"), ("I IV V", "'I'"), ("%", "'%'"), (" ", "no chord")])
def test_what_is_no_chord_is_named(text, named):
    with pytest.raises(UserError, match=named):
        parse_chords(text)
