import importlib.util
import json
import os
import shutil

import msgspec
import onnx
import pytest

import fewstep
from fewstep.bundle import Bundle, describe_file
from fewstep.bundle.overview import overview
from fewstep.io.storage import new_directory, replacing
from fewstep.manifest.variants import Statistics


def edit_manifest(bundle, edit):
    manifest = json.loads((bundle / "manifest.json").read_text())
    edit(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def picture(bundle, **options):
    with fewstep.load(bundle, device="cpu", **options) as pipeline:
        return pipeline.generate("a", seed=0, num_inference_steps=1, max_sequence_length=4).images[0].tobytes()


def test_a_moved_bundle_gives_the_same_picture(bundle_copy):
    expected = picture(bundle_copy)
    assert picture(bundle_copy.rename(bundle_copy.with_name("мой 模型 [v2] 100%"))) == expected


@pytest.mark.parametrize("name", ["graphs/denoiser.weights", "graphs/decoder.onnx", "tokenizers/t5.json"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "should have"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "checksum"),
    ],
)
def test_a_damaged_file_is_named(bundle_copy, name, damage, message):
    damage(bundle_copy / name)
    with pytest.raises(fewstep.BundleError, match=f"{name}.*{message}"):
        picture(bundle_copy)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_nothing_outside_the_folder_is_read(bundle_copy, way):
    inside = bundle_copy / "tokenizers" / "t5.json"
    outside = inside.rename(bundle_copy.with_name("t5.json"))
    inside.symlink_to(outside)
    path = {"relative": "../t5.json", "absolute": str(outside), "link": "tokenizers/t5.json"}[way]
    edit_manifest(bundle_copy, lambda manifest: manifest["encoders"][2]["tokenizer"].update(path=path))
    with pytest.raises(fewstep.BundleError, match="leads outside"):
        picture(bundle_copy)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=99, novelty=1), "format version 99.*Upgrade"),
        (lambda manifest: manifest.pop("latent"), "latent"),
        (lambda manifest: manifest["latent"].update(scale=0), "scale"),
        (lambda manifest: manifest["graphs"].pop("denoiser"), "denoiser"),
        (lambda manifest: manifest["graphs"].pop("t5"), "t5"),
        (lambda manifest: manifest["graphs"]["denoiser"]["ranges"].clear(), "no range for"),
        (lambda manifest: manifest["latent"].update(channels=4), "channels"),
        (lambda manifest: manifest["latent"].update(scale=16), "16 pixels to a latent cell"),
        (lambda manifest: manifest["schedule"].update(shift=0), ">= 0.01 .*schedule.shift"),
        (lambda manifest: manifest["encoders"].pop(), "no use for t5"),
        (lambda manifest: manifest["encoders"][0].update(length=10**12), "does not take 1000000000000 tokens"),
        (lambda manifest: manifest["encoders"][0].update(pad_id=-1), ">= 0 .*pad_id"),
        (lambda manifest: manifest["encoders"][0]["tokenizer"].update(path="a\0"), "is not a path"),
        (lambda manifest: manifest["graphs"]["decoder"]["outputs"].pop("checksum"), "no output checksum"),
        (lambda manifest: manifest["graphs"]["conditioning"]["outputs"].pop("context"), "does not give the context"),
        (lambda manifest: manifest["graphs"]["conditioning"]["ranges"].update(evaluations=[1, 0]), "range 1 to 0"),
        (lambda manifest: manifest.update(lora={"rank": 1, "layers": {}}), "layout for LoRAs"),
        (lambda manifest: manifest["wiring"]["denoiser"]["inputs"].pop("context"), "nothing gives its denoiser"),
        (lambda manifest: manifest.update(format_version=1, graphs=[]), "not a manifest of format 1"),
        (lambda manifest: manifest.update(packed="fp8"), "packed for 'fp8'"),
        (lambda manifest: manifest.update(novelty=1), "upgrade"),
    ],
)
def test_an_altered_manifest_is_refused(bundle_copy, edit, message):
    edit_manifest(bundle_copy, edit)
    with pytest.raises(fewstep.BundleError, match=message):
        picture(bundle_copy)


def test_a_manifest_saved_by_a_windows_editor_opens(bundle_copy):
    path, expected = bundle_copy / "manifest.json", Bundle(bundle_copy).manifest
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Bundle(bundle_copy).manifest == expected


def test_a_checkpoint_is_told_from_a_bundle(models):
    with pytest.raises(fewstep.BundleError, match=r"diffusers checkpoint.*fewstep export"):
        fewstep.load(models.checkpoint("tiny"))


@pytest.mark.parametrize(
    ("name", "message"),
    [("~nobody-at-all/b", "does not exist"), ("loop", "does not exist"), (os.fsdecode(b"caf\xe9"), "only UTF-8 paths")],
    ids=["tilde", "loop", "latin-1"],
)
def test_odd_paths_are_explained(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(fewstep.BundleError, match=message):
        fewstep.load(name)


def test_a_file_that_changes_after_it_was_checked_is_checked_again(bundle_copy):
    with fewstep.load(bundle_copy, device="cpu", low_memory=True) as pipeline:
        weights = pipeline.bundle.path(pipeline.bundle.manifest.graphs["t5"].weights)
        with replacing(weights) as temporary:
            temporary.write_bytes(bytes(weights.stat().st_size))
        with pytest.raises(fewstep.BundleError, match="checksum"):
            pipeline.generate("a")


def test_a_manifest_that_could_not_be_read_is_not_written(bundle_copy):
    bundle = Bundle(bundle_copy)
    editing = msgspec.structs.replace(bundle.manifest.editing, strength=float("nan"))
    with pytest.raises(fewstep.BundleError, match="not saved"):
        bundle.update(lambda manifest: msgspec.structs.replace(manifest, editing=editing))
    assert Bundle(bundle_copy).manifest == bundle.manifest


def add_statistics(root):
    bundle = Bundle(root)
    with bundle.new_folder("statistics") as folder:
        for name in "abc":
            (folder / name).write_text(name)
        record = Statistics(describe_file(bundle.root, folder / "a"), "key")
        bundle.update(lambda manifest: msgspec.structs.replace(manifest, statistics=record))
    return folder


def test_an_open_pipeline_keeps_the_files_that_a_writer_replaces(bundle_copy):
    first = add_statistics(bundle_copy)
    stale = Bundle(bundle_copy)
    with fewstep.load(bundle_copy, device="cpu", low_memory=True) as pipeline:
        add_statistics(bundle_copy)
        assert pipeline.bundle.path(pipeline.bundle.manifest.statistics.file) == first / "a"
    last = add_statistics(bundle_copy)
    assert list(last.parent.iterdir()) == [last]
    with pytest.raises(fewstep.BundleError, match=r"replaced by another command\. Open the bundle again"):
        stale.path(stale.manifest.statistics.file)


def test_nothing_is_written_through_a_link_that_leaves_the_folder(bundle_copy, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (bundle_copy / "derived").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(fewstep.BundleError, match="'derived' leads outside"):
        add_statistics(bundle_copy)


def states_during(work, folder):
    """Copy a folder before each change that `work` makes to it: all that a kill could leave."""
    states = []

    def copying(change):
        def changed(*arguments, **keywords):
            with pytest.MonkeyPatch.context() as plain:
                plain.setattr(os, "mkdir", mkdir)
                states.append(shutil.copytree(folder, folder.with_name(f"state-{len(states)}")))
            return change(*arguments, **keywords)

        return changed

    mkdir = os.mkdir
    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        work(folder)
    return states


def test_the_next_writer_first_clears_up_after_a_kill_at_any_point(bundle_copy):
    for name in ("graphs", "tokenizers"):
        shutil.rmtree(bundle_copy / name)  # there is less to copy
    add_statistics(bundle_copy)
    states = states_during(add_statistics, bundle_copy)
    assert len(states) > 5
    for state in states:
        bundle = Bundle(state)
        assert bundle.path(bundle.manifest.statistics.file).read_text() == "a"
        bundle.require_space(1)
        assert {path.name for path in state.iterdir()} - {".lock"} == {"manifest.json", "derived"}
        assert list(state.glob("derived/*")) == [bundle.path(bundle.manifest.statistics.file).parent]


def test_an_empty_folder_is_filled_in_place_and_has_no_manifest_until_it_is_whole(tmp_path, monkeypatch):
    def fill(folder):
        with new_directory(folder) as staged:
            for name in ("graphs", "tokenizers"):
                (staged / name).mkdir()
            (staged / "manifest.json").touch()

    volume, whole = tmp_path / "volume", {"graphs", "tokenizers", "manifest.json", "lost+found"}
    (volume / "lost+found").mkdir(parents=True)
    monkeypatch.chdir(volume)
    for state in states_during(fill, volume):
        if {path.name for path in state.glob("[!.]*")} == {"lost+found"}:
            fill(state)
        assert (state / "manifest.json").exists() == ({path.name for path in state.glob("[!.]*")} == whole)
    assert set(os.listdir()) == whole  # noqa: PTH208


def test_only_old_temporary_files_are_taken_for_abandoned(tmp_path):
    old, fresh, other = (tmp_path / name for name in (".fewstep-partial-1.png", ".fewstep-partial-2.png", ".partial"))
    for path in (old, fresh, other):
        path.touch()
        os.utime(path, None if path == fresh else (0, 0))
    with replacing(tmp_path / "new") as temporary:
        temporary.touch()
    assert set(tmp_path.iterdir()) == {fresh, other, tmp_path / "new"}


def test_a_missing_precision_names_the_command(models):
    with pytest.raises(fewstep.BundleError, match=r"it has fp32.*fewstep calibrate"):
        fewstep.load(models.bundle("tiny"), precision="int8")


def test_only_unrecorded_derived_folders_of_our_own_are_deleted(bundle_copy):
    bundle, notes = Bundle(bundle_copy), bundle_copy / "derived" / "notes"
    notes.mkdir(parents=True)
    (notes / ".fewstep").touch()  # as in a copy that someone made of one of ours
    with bundle.new_folder("slow") as slow:
        with bundle.new_folder("dropped") as dropped:
            (dropped / "file").touch()
        with bundle.new_folder("kept") as kept:
            copy = shutil.copy(bundle_copy / "tokenizers" / "t5.json", kept / "t5.json")
            *clips, t5 = bundle.manifest.encoders
            encoders = (*clips, msgspec.structs.replace(t5, tokenizer=describe_file(bundle.root, copy)))
            bundle.update(lambda manifest: msgspec.structs.replace(manifest, encoders=encoders))
        assert set(notes.parent.iterdir()) == {notes, slow, kept}
    assert set(notes.parent.iterdir()) == {notes, kept}


@pytest.mark.parametrize("exists", [False, True])
def test_a_new_folder_appears_whole_or_not_at_all(tmp_path, exists):
    target = tmp_path / "new"
    if exists:
        target.mkdir()

    def interrupted():
        with new_directory(target) as staged:
            (staged / "half").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert list(tmp_path.rglob("*")) == [target] * exists
    with new_directory(target) as staged:
        (staged / "whole").touch()
        with pytest.raises(fewstep.FewstepError, match="Another command"), new_directory(target):
            pass
    assert sorted(tmp_path.rglob("*")) == [target, target / "whole"]
    with pytest.raises(fewstep.FewstepError, match="already exists"), new_directory(target):
        pass


@pytest.mark.parametrize("absolute", [False, True])
def test_a_graph_cannot_name_weights_outside_the_folder(bundle_copy, absolute):
    bundle, path = Bundle(bundle_copy), bundle_copy / "graphs" / "clip_l.onnx"
    outside = shutil.copy(path.with_suffix(".weights"), bundle_copy.with_name("outside"))
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(outside) if absolute else "../../outside"
    path.write_bytes(model.SerializeToString())
    record = msgspec.to_builtins(describe_file(bundle.root, path))
    edit_manifest(bundle_copy, lambda manifest: manifest["graphs"]["clip_l"].update(model=record))
    with pytest.raises(fewstep.BackendError, match="External data path validation failed"):
        picture(bundle_copy)
    if importlib.util.find_spec("tensorrt_rtx"):
        from fewstep_export.engines.build import build

        with pytest.raises(fewstep.FewstepError, match="clip_l"):
            build(bundle_copy, gpu="sm89")


def test_onnxruntime_is_not_listed_for_a_bf16_bundle(models):
    assert [each.backends for each in overview(Bundle(models.bundle("tiny", "bf16"))).deployments] == [("xla",)]
