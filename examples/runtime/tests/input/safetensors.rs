//! Hugging Face folders, whole and damaged.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use pi2_runtime::checkpoint::Checkpoint;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use crate::{assert_fails, copy_of, edit_json, fixture};

const VALUES: [f32; 6] = [1.0, -2.5, 0.0, 0.125, 96.0, -0.5];
const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

/// Writes tensors of two columns.
fn save(path: &Path, tensors: &[(&str, Dtype, &[f32])]) {
    let encode = |&(_, dtype, values): &(&str, Dtype, &[f32])| -> Vec<u8> {
        let bytes = |&value: &f32| match dtype {
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        values.iter().flat_map(bytes).collect()
    };
    let data: Vec<_> = tensors.iter().map(encode).collect();
    let views = tensors.iter().zip(&data).map(|(&(name, dtype, values), bytes)| {
        (name, TensorView::new(dtype, vec![values.len() / 2, 2], bytes).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), "{\n\"model_type\": \"llamà\"\n}").unwrap();
    folder
}

fn single(tensors: &[(&str, Dtype, &[f32])]) -> TempDir {
    let folder = folder();
    save(&folder.path().join("model.safetensors"), tensors);
    folder
}

fn sharded() -> TempDir {
    let folder = folder();
    save(&folder.path().join(SHARDS[0]), &[("a", Dtype::F32, &VALUES)]);
    save(&folder.path().join(SHARDS[1]), &[("b", Dtype::BF16, &VALUES)]);
    let index = json!({ "weight_map": { "a": SHARDS[0], "b": SHARDS[1] } });
    fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
    folder
}

fn names(path: impl AsRef<Path>) -> Vec<String> {
    Checkpoint::open(path).unwrap().names().map(str::to_owned).collect()
}

#[test]
fn reads_each_float_type_whole_and_by_rows() {
    let folder = single(&[
        ("a", Dtype::F32, &VALUES),
        ("b", Dtype::F16, &VALUES),
        ("c", Dtype::BF16, &VALUES),
    ]);
    let checkpoint = Checkpoint::open(&folder).unwrap();
    for (name, bits) in [("a", 32), ("b", 16), ("c", 16)] {
        assert_eq!(checkpoint.shape(name), Some(&[3, 2][..]));
        assert_eq!(checkpoint.source_type(name).map(|it| it.bits()), Some(bits));
        assert_eq!(checkpoint.read(name).unwrap(), VALUES);
        assert_eq!(checkpoint.read_rows(name, 1..3).unwrap(), VALUES[2..]);
        assert!(checkpoint.read_rows(name, 3..3).unwrap().is_empty());
    }
    assert_fails(checkpoint.read_rows("a", 2..4), &["\"a\"", "3 rows"]);
    assert_fails(checkpoint.read("d"), &["no tensor \"d\""]);
}

#[test]
fn threads_share_a_tensor_that_takes_several_reads() {
    let values: Vec<f32> = (0..200_000).map(|i| i as f32).collect();
    let folder = single(&[("a", Dtype::F32, &values)]);
    let (checkpoint, values) = (&Checkpoint::open(&folder).unwrap(), &values);
    std::thread::scope(|scope| {
        for first in [0, 7, 33_000] {
            scope.spawn(move || {
                assert_eq!(checkpoint.read_rows("a", first..100_000).unwrap(), values[2 * first..]);
            });
        }
    });
}

#[test]
fn any_file_of_a_sharded_model_opens_all_of_it() {
    let folder = sharded();
    for name in ["", "config.json", INDEX, SHARDS[1]] {
        assert_eq!(names(folder.path().join(name)), ["a", "b"]);
    }
}

#[test]
fn a_stray_consolidated_file_is_ignored() {
    let folder = sharded();
    save(&folder.path().join("consolidated.safetensors"), &[("stray", Dtype::F32, &VALUES)]);
    assert_eq!(names(&folder), ["a", "b"]);
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_eq!(names(&folder), ["a", "b"]);
}

#[test]
fn a_missing_shard_is_named() {
    let folder = sharded();
    fs::remove_file(folder.path().join(SHARDS[1])).unwrap();
    assert_fails(Checkpoint::open(&folder), &[SHARDS[1], "missing"]);
}

#[test]
fn a_tensor_in_two_shards_is_refused() {
    let folder = sharded();
    save(&folder.path().join(SHARDS[1]), &[("a", Dtype::F32, &VALUES)]);
    assert_fails(Checkpoint::open(&folder), &["\"a\"", SHARDS[0], SHARDS[1]]);
}

#[test]
fn an_index_cannot_point_outside_the_folder() {
    let (folder, other) = (sharded(), single(&[("b", Dtype::F32, &VALUES)]));
    let absolute = other.path().join("model.safetensors");
    let relative =
        Path::new("..").join(other.path().file_name().unwrap()).join("model.safetensors");
    for name in [absolute.to_str().unwrap(), relative.to_str().unwrap(), "..\\x", "C:x", "\x1b[2J"]
    {
        edit_json(&folder.path().join(INDEX), |index| index["weight_map"]["b"] = name.into());
        assert_fails(Checkpoint::open(&folder), &["outside the model's folder"]);
    }
}

#[test]
fn nan_and_infinity_name_their_tensor() {
    let folder =
        single(&[("nan\x1b", Dtype::BF16, &[0.0, f32::NAN]), ("big", Dtype::F16, &[1e9, 0.0])]);
    let checkpoint = Checkpoint::open(&folder).unwrap();
    assert_fails(checkpoint.read("nan\x1b"), &["\"nan", "NaN or infinity"]);
    assert_fails(checkpoint.read("big"), &["\"big\"", "NaN or infinity"]);
}

#[test]
fn quantised_checkpoints_are_refused_by_name() {
    let folder = single(&[("x.qweight", Dtype::I32, &VALUES)]);
    assert_fails(Checkpoint::open(&folder), &["x.qweight", "I32"]);
    let config = folder.path().join("config.json");
    edit_json(&config, |config| config["quantization_config"] = json!({ "quant_method": "gptq" }));
    assert_fails(Checkpoint::open(&folder), &["quantization_config", "gptq"]);
}

#[test]
fn stand_ins_for_a_file_say_what_to_do() {
    let folder = folder();
    assert_fails(Checkpoint::open(&folder), &["no model.safetensors"]);
    fs::write(folder.path().join("pytorch_model.bin"), "PK").unwrap();
    assert_fails(Checkpoint::open(&folder), &["PyTorch", "save_pretrained"]);
    assert_fails(Checkpoint::open(folder.path().join("pytorch_model.bin")), &["not a model"]);
    assert_fails(Checkpoint::open(folder.path().join("absent")), &["absent", "does not exist"]);

    let weights = folder.path().join("model.safetensors");
    fs::write(&weights, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
        .unwrap();
    assert_fails(Checkpoint::open(&folder), &["model.safetensors", "git lfs pull"]);
    fs::write(&weights, "<!DOCTYPE html>\n<html>").unwrap();
    assert_fails(Checkpoint::open(&folder), &["web page"]);
    fs::remove_file(folder.path().join("config.json")).unwrap();
    assert_fails(Checkpoint::open(&folder), &["config.json", "missing"]);
}

#[test]
fn truncation_at_any_length_is_noticed() {
    let folder = single(&[("a", Dtype::F32, &VALUES)]);
    let path = folder.path().join("model.safetensors");
    let (bytes, opened) = (fs::read(&path).unwrap(), Checkpoint::open(&folder).unwrap());
    for length in 0..bytes.len() {
        fs::write(&path, &bytes[..length]).unwrap();
        assert_fails(Checkpoint::open(&folder), &["model.safetensors", "cut short"]);
        assert_fails(opened.read("a"), &["cut short"]);
    }
}

#[test]
fn enormous_claims_are_refused() {
    let folder = folder();
    let path = folder.path().join("model.safetensors");
    fs::write(&path, u64::MAX.to_le_bytes()).unwrap();
    assert_fails(Checkpoint::open(&folder), &["over the limit"]);
    for (shape, end) in
        [([1_u64 << 40, 1], 1_u64 << 42), ([1 << 40, 1 << 40], 0), ([0, 1 << 60], 0)]
    {
        let header = json!({ "a": { "dtype": "F32", "shape": shape, "data_offsets": [0, end] } })
            .to_string();
        fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
            .unwrap();
        assert_fails(Checkpoint::open(&folder), &["model.safetensors"]);
    }
}

#[test]
fn config_reads_the_same_however_it_was_saved() {
    let folder = single(&[("a", Dtype::F32, &VALUES)]);
    let (clean, path) = (Checkpoint::open(&folder).unwrap(), folder.path().join("config.json"));
    let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
    for bytes in
        [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        fs::write(&path, bytes).unwrap();
        let checkpoint = Checkpoint::open(&folder).unwrap();
        assert_eq!(checkpoint.config(), &json!({ "model_type": "llamà" }));
        assert_eq!(checkpoint.fingerprint().unwrap(), clean.fingerprint().unwrap());
    }
    for broken in ["{\"a\": 1,}".to_owned(), "[]".to_owned(), "[".repeat(100_000)] {
        fs::write(&path, broken).unwrap();
        assert_fails(Checkpoint::open(&folder), &["config.json", "JSON"]);
    }
}

#[test]
fn the_fingerprint_follows_content_and_nothing_else() {
    let fingerprint = |path: &Path| Checkpoint::open(path).unwrap().fingerprint().unwrap();
    let copy = copy_of("models/llama");
    let mut seen = vec![fingerprint(copy.path())];
    assert_eq!(seen[0], fingerprint(&fixture("models/llama")));
    let unsharded = single(&[("a", Dtype::F32, &VALUES), ("b", Dtype::BF16, &VALUES)]);
    assert_eq!(fingerprint(unsharded.path()), fingerprint(sharded().path()));

    let mut assert_changed = || {
        let new = fingerprint(copy.path());
        assert!(!seen.contains(&new));
        seen.push(new);
    };
    let weights = copy.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&weights, bytes).unwrap();
    assert_changed();
    edit_json(&copy.path().join("config.json"), |config| config["rms_norm_eps"] = 0.5.into());
    assert_changed();
    for name in ["tokenizer.json", "chat_template.jinja"] {
        fs::write(copy.path().join(name), "{}").unwrap();
        assert_changed();
    }
}
