import errno
import re
import shutil
from pathlib import Path

import av
import numpy as np
import pysubs2
import pytest
from books import epub, picture
from helpers import finish, launch, speech_command, tiny_codec_command, wait_for
from serving import ALIGNED_VOICE, BEEPING_VOICE, PARLER
from tinytag import TinyTag

from audiotrain import audio
from audiotrain.audio.m4b import BookTags, ChapterMark
from audiotrain.commands import narration
from audiotrain.utils.destinations import AUDIO_COMMENT, is_unedited_audio

BOOK = "# One\n\nGo on.\n\n# Two\n\nFar.\n\nNear.\n\nHere.\n\n# Three\n\nStop."
READ = ("generate", BEEPING_VOICE, "--document", "book.md", "--out", "a.m4b", "--subtitles", "a.srt")


def names():
    return sorted(path.name for path in Path().iterdir())


def chapters_of(path):
    with av.open(path) as file:
        return [
            (one["metadata"]["title"], *(float(one[end] * one["time_base"]) for end in ("start", "end")))
            for one in file.chapters()
        ]


@pytest.fixture
def stop_after(monkeypatch):
    """Make a reading fail while it writes the part after so many. Returns the list of the parts that are started."""
    Path("book.md").write_text(BOOK)
    monkeypatch.setattr(narration, "PART_CHUNKS", 2)
    follow = narration.Timeline.follow
    started = []

    def arm(parts, error=KeyboardInterrupt):
        def failing(self, *arguments):
            started.append(self)
            yield from follow(self, *arguments)
            if len(started) == parts + 1:
                raise error

        monkeypatch.setattr(narration.Timeline, "follow", failing)
        return started

    return arm


def test_an_epub_becomes_an_audiobook_whose_chapters_start_at_their_first_words(cli):
    pages = {"a.xhtml": "<h1>Café</h1><p>Go on.</p>", "b.xhtml": "<h1>你好</h1>", "c.xhtml": "<h1>Two</h1><p>Stop.</p>"}
    cover = '<item id="c" href="c.png" media-type="image/png" properties="cover-image"/>'
    metadata = "<dc:title>The Mill</dc:title><dc:creator>Åsa</dc:creator>"
    Path("book.epub").write_bytes(epub(pages, {"c.png": picture()}, cover, metadata))
    command = ("generate", ALIGNED_VOICE, "--document", "book.epub", "--out", "a.m4b")
    assert "found 2 chapters: 'Café', 'Two'." in cli(*command, "--subtitles", "a.srt")
    tags, cues = TinyTag.get("a.m4b", image=True), pysubs2.load("a.srt")
    assert (tags.title, tags.artist, tags.images.any.data) == ("The Mill", "Åsa", picture())
    assert [cue.plaintext for cue in cues] == ["Café", "Go on.", "Two", "Stop."]
    assert cues[2].start - cues[1].end == 1000 * narration.SECTION_PAUSE
    join, end = (pytest.approx(time / 1000, abs=0.001) for time in (cues[2].start, cues[3].end))
    assert chapters_of("a.m4b") == [("Café", 0, join), ("Two", join, end)]
    assert names() == ["a.m4b", "a.srt", "book.epub"]

    Path("mine.webp").write_bytes(picture("WEBP"))
    cli(*command, "--title", "Mine", "--author", "Bo", "--cover", "mine.webp")
    tags = TinyTag.get("a.m4b", image=True)
    assert (tags.title, tags.artist, tags.images.any.mime_type) == ("Mine", "Bo", "image/jpeg")
    Path("a.m4b").write_bytes(Path("a.m4b").read_bytes().replace(b"Mine", b"Mind"))
    assert "--overwrite" in cli(*command, code=2)
    assert "is not a JPEG" in cli(*command, "--overwrite", "--cover", "a.srt", code=2)


@pytest.mark.parametrize(
    ("text", "is_foreign"),
    [
        ("Le vieux moulin se trouvait au bord de la rivière, et personne ne venait jamais le voir.", True),
        ("The old mill stood by the river, and nobody ever came to see it. C'est la vie.", False),
    ],
)
def test_a_book_in_another_language_than_the_voices_gets_a_note(cli, text, is_foreign):
    Path("book.epub").write_bytes(epub({"a.xhtml": text}, metadata="<dc:language>de</dc:language>"))
    printed = cli("generate", ALIGNED_VOICE, "--document", "book.epub", "--out", "a.wav")
    assert ("look like French, but the voice's language is en" in printed) == is_foreign


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("--text-file", "book.epub", "use generate --document"),
        ("--document", "absent.epub", "absent.epub: it cannot be read (No such file or directory)"),
        ("--text-file", "absent.txt", "absent.txt: it cannot be read (No such file or directory)"),
    ],
)
def test_a_book_that_is_given_in_the_wrong_way_is_refused_with_the_fix(cli, option, name, message):
    Path("book.epub").write_bytes(epub({"a.xhtml": "Go."}))
    assert message in cli("generate", ALIGNED_VOICE, option, name, "--out", "a.m4b", code=2)
    assert names() == ["book.epub"]


def test_a_text_that_is_a_files_name_is_said_with_a_hint(cli):
    Path("book.epub").touch()
    assert "use --document" in cli("generate", ALIGNED_VOICE, "--text", "book.epub", "--out", "a.wav")


@pytest.mark.parametrize("rate", [8000, 20000])
def test_an_audiobook_keeps_its_timing_and_any_number_of_chapters(rate):
    sound = (0.3 * np.sin(np.linspace(10, 70, 3 * rate) ** 2)).astype(np.float32)
    marks = [
        ChapterMark(f"{number} {'é' * 200}", number * rate // 100, (number + 1) * rate // 100) for number in range(300)
    ]
    audio.write_blocks("a.m4b", np.split(sound, 3), rate, AUDIO_COMMENT, tags=BookTags("A" * 70_000, chapters=marks))
    error = audio.read("a.m4b", rate)[: len(sound)] - sound
    assert np.sqrt(np.mean(error**2)) < 0.02
    assert [start for _, start, _ in chapters_of("a.m4b")] == [number / 100 for number in range(300)]
    assert is_unedited_audio(Path("a.m4b"))  # The title puts the tag far into the file, as a long index does.


@pytest.mark.parametrize(
    ("parts", "error", "code"), [(1, KeyboardInterrupt, 130), (2, OSError(errno.ENOSPC, "No space left"), 2)]
)
def test_a_stopped_reading_continues_with_its_seed_and_equals_an_unbroken_reading(cli, stop_after, parts, error, code):
    started = stop_after(parts, error)
    assert "Run the same command again" in cli(*READ, code=code)
    assert not Path("a.m4b").exists()
    printed = cli(*READ)
    assert "continuing" in printed
    assert len(started) == 4 + 1
    assert names() == ["a.m4b", "a.srt", "book.md"]
    continued = [Path(name).read_bytes() for name in ("a.m4b", "a.srt")]
    assert "continuing" not in cli(*READ, "--seed", re.search(r"seed (\d+)", printed)[1])
    assert [Path(name).read_bytes() for name in ("a.m4b", "a.srt")] == continued


def test_parts_are_not_reused_after_a_change_or_when_damaged(cli, stop_after):
    shutil.copytree(BEEPING_VOICE, "voice")
    Path("words.txt").write_text("go\tgoo")
    command = ("generate", "voice", "--document", "book.md", "--out", "a.wav", "--lexicon", "words.txt")

    def continues(*options):
        stop_after(1).clear()
        return "continuing" in cli(*command, *options, code=130)

    assert not any(continues(*options) for options in [(), ("--speed", 1.1), ("--loudness", -20), ("--seed", 1)])
    assert continues()
    for part in Path().glob(".*/*-0.flac"):
        part.write_bytes(part.read_bytes()[:-9])
    assert not continues()
    weights = Path("voice/model.safetensors").read_bytes()
    changes = {
        "words.txt": b"go\tgee",
        "book.md": BOOK.encode() + b" Now.",
        "voice/model.safetensors": weights[:-4] + bytes(4),
    }
    for name, content in changes.items():
        Path(name).write_bytes(content)
        assert not continues()
    assert "continuing" in cli(*command)
    assert names() == ["a.wav", "book.md", "voice", "words.txt"]


@pytest.mark.slow
def test_parts_are_not_reused_with_another_decoder(cli, stop_after, codec_run, songs, recordings):
    speech = [setting for setting in speech_command(recordings, "voice") if not setting.startswith("codec")]
    cli(*speech, f"compression_model_checkpoint={codec_run}", "optim.steps=1")
    cli(*tiny_codec_command(None, songs, "tuned", f"init_from={codec_run}", "freeze=[encoder,quantizer]"))
    Path("book.md").write_text("# A\n\nA b.\n\n# B\n\nB c.\n\n# C\n\nC a.")

    def continues(*options):
        stop_after(1).clear()
        return "continuing" in cli("generate", "voice", "--document", "book.md", "--out", "a.wav", *options, code=130)

    assert [continues(*options) for options in [(), (), ("--decoder", "tuned")]] == [False, True, False]


def test_a_second_reading_to_the_same_file_is_refused(cli):
    Path("book.md").write_text(BOOK)
    with narration.folder_for_parts(Path("a.m4b")) as folder:
        assert "Another command is writing" in cli(*READ, code=2)
        assert folder.exists()
    assert names() == ["book.md"]


def test_parler_keeps_one_voice_through_all_chapters(cli, monkeypatch):
    from audiotrain.models.parler import ParlerTTS

    prefixes = []
    decode_batch = ParlerTTS.decode_batch

    def watched(self, prompts, options, generator):
        prefixes.append(options.prefix)
        return decode_batch(self, prompts, options, generator)

    monkeypatch.setattr(ParlerTTS, "decode_batch", watched)
    Path("book.md").write_text("# A\n\nGo.\n\n# B")
    cli("generate", PARLER, "--document", "book.md", "--out", "a.wav", "--subtitles", "a.srt", "--seed", 0)
    first, second = (prefix for prefix in prefixes if prefix.numel())
    assert first.equal(second)
    assert [cue.plaintext for cue in pysubs2.load("a.srt")] == ["A", "Go.", "B"]


@pytest.mark.slow
def test_a_killed_reading_continues_and_leaves_nothing_behind(cli):
    Path("book.md").write_text("".join(f"# Part {number}\n\nHello there.\n\n" for number in range(12)))
    command = ("generate", ALIGNED_VOICE, "--document", "book.md", "--seed", 3, "--temperature", 1, "--out")
    process = launch(*command, "a.m4b")
    wait_for(lambda: any(Path().glob(".*/*-1.json")), process)
    process.kill()
    finish(process, -9)
    assert "continuing" in cli(*command, "a.m4b")
    cli(*command, "b.m4b")
    assert Path("a.m4b").read_bytes() == Path("b.m4b").read_bytes()
    assert names() == ["a.m4b", "b.m4b", "book.md"]
