"""No package but `files` changes anything on the disk by itself."""

import ast

import pytest
from helpers import ROOT

METHODS = {
    *("write_text", "write_bytes", "mkdir", "touch", "unlink", "rmdir", "rename", "chmod", "symlink_to", "hardlink_to"),
    *("save_pretrained", "savefig", "to_csv", "tofile", "save_checkpoint"),
}
FUNCTIONS = {
    *("os.remove", "os.replace", "os.makedirs", "os.symlink", "os.link", "os.truncate", "os.open", "os.removedirs"),
    *("torch.save", "np.save", "np.savez", "soundfile.write", "safetensors.torch.save_file", "OmegaConf.save"),
}
OPENERS = {"open", "SoundFile"}
# Each yields a new place of its own, which any library may fill.
SCRATCH = {"atomic", "staged_folder", "TemporaryDirectory"}
# Libraries that write by themselves, to a place that their caller took from the gate.
INSIDE_THE_GATE = {
    ("checkpoints/musicgen.py", "musicgen.save_pretrained"),  # The export's staged folder.
    ("checkpoints/musicgen.py", "transformers.MusicgenProcessor(extractor, tokenizer).save_pretrained"),
    ("checkpoints/musicgen.py", "tokenizer.save_pretrained"),
    ("checkpoints/codecs.py", "part.save_pretrained"),
    ("checkpoints/parler.py", "safetensors.torch.save_file"),
    ("audio/m4b.py", "av.open"),  # The temporary file of `write_blocks`.
    ("audio/writing.py", "av.open"),  # Memory.
    ("training/optimizers.py", "torch.save"),  # Memory.
    ("report/page.py", "soundfile.write"),  # Memory.
    ("corpus/rooms.py", "soundfile.write"),  # Memory.
    ("serve/takes.py", "soundfile.write"),  # Memory.
    ("training/callbacks/run.py", "self.trainer.save_checkpoint"),  # Through AtomicCheckpointIO.
}


def is_a_write(call):
    name = ast.unparse(call.func)
    owner, _, method = name.rpartition(".")
    if method in OPENERS:
        modes = [*call.args[:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
        return any(isinstance(mode, ast.Constant) and str(mode.value).strip("bt") not in ("r", "") for mode in modes)
    if owner == "shutil":
        return method not in ("which", "disk_usage", "get_terminal_size")
    return name in FUNCTIONS or (owner not in ("", "files") and method in METHODS)


def is_scratch_block(node):
    calls = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
    return any(isinstance(call, ast.Call) and ast.unparse(call.func).split(".")[-1] in SCRATCH for call in calls)


def writes_in(node):
    if is_scratch_block(node):
        return
    if isinstance(node, ast.Call) and is_a_write(node):
        yield ast.unparse(node.func)
    for child in ast.iter_child_nodes(node):
        yield from writes_in(child)


def test_only_the_gate_writes():
    package = ROOT / "audiotrain"
    found = {
        (path.relative_to(package).as_posix(), call)
        for path in package.rglob("*.py")
        if path.name != "files.py"
        for call in writes_in(ast.parse(path.read_bytes()))
    }
    assert found == INSIDE_THE_GATE


@pytest.mark.parametrize("line", ["path.unlink()", "open(path, 'wb')", "path.open(mode='a')", "shutil.rmtree(path)"])
def test_a_write_outside_the_gate_is_seen(line):
    assert list(writes_in(ast.parse(line)))
    assert not list(writes_in(ast.parse(f"with atomic(target) as path: {line}")))
