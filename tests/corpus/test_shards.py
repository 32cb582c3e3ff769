import json
import shutil
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from helpers import assert_same_weights, corpus_at, reasons, small, tone, wav_bytes, write_tar

import audiotrain
from audiotrain import audio
from audiotrain.audio import decoding
from audiotrain.utils.cache_store import cache_folder


def samples(count, first=0):
    files = {}
    for number in range(first, first + count):
        files[f"part/{number}.wav"] = wav_bytes(number)
        files[f"part/{number}.json"] = json.dumps({"text": f"Tone {number}", "speaker": number % 2}).encode()
    return files


def write_parquet(path, count, **columns):
    cells = [{"bytes": wav_bytes(number), "path": f"../{number}.wav"} for number in range(count)]
    table = pyarrow.table({"audio": cells, "sentence": [f"Tone {number}" for number in range(count)], **columns})
    features = {"genre": {"names": ["folk", "rock"], "_type": "ClassLabel"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=2)


def test_a_tars_members_are_clips_with_their_own_audio_and_fields():
    mp3 = tone("x/a.mp3", rate=16000).read_bytes()
    write_tar(
        "data/0.tar", samples(2) | {"./b.seg0.mp3": mp3, "./b.txt": "Caf\u00e9".encode("utf-16"), "._b.mp3": b"x"}
    )
    corpus = corpus_at("data")
    assert [(clip.text, clip.speaker) for clip in corpus.clips] == [("Tone 0", "0"), ("Tone 1", "1"), ("Caf\u00e9", "")]
    assert (corpus.clips[2].read(16000) == audio.read("x/a.mp3", 16000)).all()
    assert not corpus.problems


def test_a_members_name_is_never_used_as_a_path(cli, tmp_path):
    victim = tone(tmp_path / "victim/song.wav", seconds=3)
    before = victim.read_bytes()
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{victim}\n#EXT-X-ENDLIST\n".encode()
    write_tar("data/0.tar", {str(victim): wav_bytes(0), "../../escaped.wav": wav_bytes(1), "list.mp3": playlist})
    with tarfile.open("data/0.tar", "a") as tar:
        link = tarfile.TarInfo("link.wav")
        link.type, link.linkname = tarfile.SYMTYPE, str(victim)
        tar.addfile(link)
    assert [clip.duration for clip in corpus_at("data").clips] == [1, 1]
    cli("prepare", "data", "deep/out")
    assert victim.read_bytes() == before
    assert not list(tmp_path.parent.rglob("*escaped*"))


@pytest.mark.parametrize("where", ["in the audio", "in a header", "between members"])
def test_a_truncated_tar_is_named_and_all_before_the_cut_is_kept(where):
    write_tar("data/0.tar", samples(2))
    write_tar("data/1.tar", samples(3, first=2))
    with tarfile.open("data/1.tar") as tar:
        last = tar.getmember("part/4.wav")
    cut = {"in the audio": last.offset_data + 900, "in a header": last.offset + 100, "between members": last.offset}
    Path("data/1.tar").write_bytes(Path("data/1.tar").read_bytes()[: cut[where]])
    corpus = corpus_at("data")
    assert [clip.text for clip in corpus.clips] == [f"Tone {number}" for number in range(4)]
    assert reasons(corpus) == {"1.tar": "truncated"}


def test_damaged_shards_and_members_are_named_and_the_rest_train(train):
    write_tar("data/0.tar", samples(4) | {"bad.wav": b"not audio"})
    write_parquet("data/1.parquet", 2)
    Path("data/1.parquet").write_bytes(Path("data/1.parquet").read_bytes()[:9000])
    shutil.make_archive("data/2", "gztar", "data", "0.tar")
    printed = train("optim.steps=1", dset="data")
    for named in (
        "0.tar::bad.wav",
        "1.parquet: it is not a whole Parquet file",
        "2.tar.gz: it cannot be read in place",
    ):
        assert named in printed


def test_parquet_gives_its_text_classes_and_splits():
    write_parquet("data/data/train-00000-of-00001.parquet", 3, genre=[1, 0, 1], embedding=[[0.5]] * 3)
    write_parquet("data/data/test-00000-of-00001.parquet", 1)
    corpus = corpus_at("data")
    assert [(clip.text, clip.tags["genre"]) for clip in corpus.part("train")] == [
        ("Tone 0", "rock"),
        ("Tone 1", "folk"),
        ("Tone 2", "rock"),
    ]
    assert len(corpus.part("test")) == 1
    assert "embedding" not in corpus.clips[-1].tags


@pytest.mark.slow
def test_shards_train_to_the_same_weights_as_the_files_in_them(encodec_folder):
    files = samples(6)
    for name, content in files.items():
        Path("files", name).parent.mkdir(parents=True, exist_ok=True)
        Path("files", name).write_bytes(content)
    write_tar("shards/0.tar", files)
    for source in ("files", "shards"):
        overrides = [key for key in small(source, f"run-{source}", optim__steps=2)["overrides"] if "codec." not in key]
        codec = ["codec=encodec_32khz", f"compression_model_checkpoint={encodec_folder}", f"cache.path=cache-{source}"]
        audiotrain.train(overrides=overrides + codec)
    assert_same_weights("run-files", "run-shards")


@pytest.mark.slow
def test_each_row_group_is_read_once_to_fill_the_token_cache(monkeypatch):
    write_parquet("data/0.parquet", 24)
    arguments = small("data", datasource__valid_fraction=0)
    audiotrain.build(**arguments)
    shutil.rmtree(cache_folder() / "tokens")
    decoding._row_group.cache_clear()
    audiotrain.build(**arguments)
    assert decoding._row_group.cache_info().misses == 12


def test_a_backup_beside_the_audio_is_not_a_second_corpus():
    for number in range(3):
        tone(f"data/{number}.wav")
    write_tar("data/backup.tar", samples(3))
    corpus = corpus_at("data")
    assert corpus.layout == "folder"
    assert "datasource.layout=shards" in corpus.notes[0]
    assert len(corpus_at("data", layout="shards").clips) == 3


def test_a_pattern_picks_some_shards():
    for number in range(4):
        write_tar(f"data/s-{number:02d}.tar", samples(1, first=number))
    assert [clip.text for clip in audiotrain.check("data/s-{01..02}.tar").clips] == ["Tone 1", "Tone 2"]
    assert len(audiotrain.check("data/s-*.tar").clips) == 4


def test_nemos_manifest_describes_the_members_of_its_shards():
    write_tar("data/audio_0.tar", {"_mnt_a.wav": wav_bytes(0)})
    Path("data/tarred_audio_manifest.json").write_text('{"audio_filepath": "_mnt_a.wav", "text": "A", "duration": 1}')
    assert [clip.text for clip in corpus_at("data").clips] == ["A"]


def test_a_set_of_shards_that_lacks_some_is_noted():
    write_parquet("data/train-00000-of-00002.parquet", 1)
    assert "only 1 of the 2 shards" in corpus_at("data").notes[0]
