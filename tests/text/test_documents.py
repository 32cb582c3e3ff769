import pytest

from audiotrain.text import documents
from audiotrain.text.documents import split_document

BOOK = """---
title: Not read
---
# The *first* chapter

Dr. Smith met J. R. Jones at 5 p.m. on Monday. He said "Go!" It was
[far](https://example.com/x) & <b>wet</b>.[^1]

![a picture](a.png)

- one `item`
- [x] \x1b[32manother\x1b[0m

```
not = read
```

* * *

Is 1 < 2?
"""


def test_markdown_is_read_as_its_words_with_pauses_for_its_parts():
    assert [sentence[:2] for sentence in split_document(BOOK, "en", is_markdown=True)] == [
        ("The first chapter", 0),
        ("Dr. Smith met J. R. Jones at 5 p.m. on Monday.", documents.PARAGRAPH_PAUSE),
        ('He said "Go!"', documents.SENTENCE_PAUSE),
        ("It was far & wet.", documents.SENTENCE_PAUSE),
        ("one item", documents.PARAGRAPH_PAUSE),
        ("another", documents.ITEM_PAUSE),
        ("Is 1 < 2?", documents.SECTION_PAUSE),
    ]


@pytest.mark.parametrize("parting", ["\n", "\n\n", "\n \n\n"])
def test_plain_text_keeps_its_marks_and_joins_wrapped_lines(parting):
    text = f"    1 * 2 is <two>, as\nyou know.{parting}    So it is."
    assert [sentence[:2] for sentence in split_document(text, "en", is_markdown=False)] == [
        ("1 * 2 is <two>, as you know.", 0),
        ("So it is.", documents.PARAGRAPH_PAUSE),
    ]


def test_a_text_with_no_full_stop_is_still_cut():
    lengths = [len(text) for text, *_ in split_document("word " * 5000, "en", is_markdown=False)]
    assert max(lengths) <= documents.MAX_SENTENCE
    assert sum(lengths) + len(lengths) == 25000


def test_an_abbreviation_in_the_lexicon_does_not_end_a_sentence():
    text = "Ask Dipl. Meyer. Then go."
    assert len(list(split_document(text, "en", is_markdown=False))) == 3
    sentences = split_document(text, "en", is_markdown=False, lexicon={"Dipl.": "diploma"})
    assert [sentence.text for sentence in sentences] == ["Ask Dipl. Meyer.", "Then go."]
