import importlib.util
import json
import shutil

import msgspec
import onnx
import pytest

import fewstep
from fewstep.bundle import Bundle, describe_file
from fewstep.files import new_directory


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


def test_a_missing_precision_names_the_command(models):
    with pytest.raises(fewstep.BundleError, match=r"it has fp32.*fewstep calibrate"):
        fewstep.load(models.bundle("tiny"), precision="int8")


def test_only_unrecorded_derived_folders_of_our_own_are_deleted(bundle_copy):
    bundle, notes = Bundle(bundle_copy), bundle_copy / "derived" / "notes"
    notes.mkdir(parents=True)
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
    bundle, path = Bundle(bundle_copy), bundle_copy / "graphs" / "decoder.onnx"
    outside = shutil.copy(path.with_suffix(".weights"), bundle_copy.with_name("outside"))
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(outside) if absolute else "../../outside"
    path.write_bytes(model.SerializeToString())
    record = msgspec.to_builtins(describe_file(bundle.root, path))
    edit_manifest(bundle_copy, lambda manifest: manifest["graphs"]["decoder"].update(model=record))
    with pytest.raises(fewstep.BackendError, match="External data path validation failed"):
        picture(bundle_copy)
    if importlib.util.find_spec("tensorrt_rtx"):
        from fewstep_export.engines.build import build

        with pytest.raises(fewstep.FewstepError, match="decoder"):
            build(bundle_copy, gpu="sm89")
