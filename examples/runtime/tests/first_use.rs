//! Conversion on first use, and the packs that it keeps.

#![cfg(unix)]

mod support;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use pi2_io::{Backend, Pack};
use pi2_runtime::convert::{Conversion, Options, Quant, Recipe};
use pi2_runtime::size::Size;
use pi2_runtime::source::Source;
use serde_json::Value;
use support::{Fixture, PROMPT, Pi2, text};
use tempfile::TempDir;

/// A model folder that has not been converted.
struct Model {
    folder: TempDir,
    pi2: Pi2,
}

impl Model {
    fn new(family: &str) -> Self {
        Self::of(&Fixture::load(family))
    }

    fn of(fixture: &Fixture) -> Self {
        let folder = fixture.write();
        Self { pi2: Pi2 { home: folder.path().join("home") }, folder }
    }

    /// `llama2` with so many neurons, which take time and memory to convert.
    fn wide(neurons: usize) -> Self {
        let mut fixture = Fixture::load("llama2");
        fixture.configs[0]["intermediate_size"] = neurons.into();
        let sides = fixture.tensors.iter_mut().flat_map(|(_, shape, ..)| shape);
        sides.filter(|side| **side == 96).for_each(|side| *side = neurons);
        Self::of(&fixture)
    }

    fn path(&self) -> &str {
        text(self.folder.path())
    }

    fn weights(&self) -> File {
        File::options().write(true).open(self.folder.path().join("model.safetensors")).unwrap()
    }

    /// Changes one weight in the middle of an FFN, and gives the file its date back.
    fn tune(&self) {
        let bytes = fs::read(self.folder.path().join("model.safetensors")).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let down = tensors.tensor("model.layers.0.mlp.down_proj.weight").unwrap().data();
        let at = down.as_ptr() as usize - bytes.as_ptr() as usize + down.len() / 4;
        let (file, date) = (self.weights(), self.weights().metadata().unwrap().modified().unwrap());
        file.write_all_at(&8f32.to_le_bytes(), at as u64).unwrap();
        file.set_modified(date).unwrap();
    }

    /// The hash of a run's logits, and its notes but for the remark on how it ended.
    fn run(&self, args: &[&str]) -> (Value, String) {
        let (out, notes) =
            self.pi2.ok(&[&["run", self.path(), PROMPT, "-n", "4", "--json"], args].concat(), "");
        let notes = notes.lines().filter(|line| !line.starts_with('[')).collect();
        (serde_json::from_str::<Value>(&out).unwrap()["logits_hash"].take(), notes)
    }

    /// The files below `folder` in the cache, but for locks.
    fn kept(&self, folder: &str) -> Vec<PathBuf> {
        let files = self.pi2.home.join(folder).read_dir().into_iter().flatten();
        let files = files.map(|file| file.unwrap().path());
        files.filter(|path| path.extension() != Some("lock".as_ref())).collect()
    }

    fn pack(&self) -> PathBuf {
        <[_; 1]>::try_from(self.kept("packs")).map(|[pack]| pack).unwrap()
    }

    /// Runs once the source is old enough to be recorded.
    fn settle(&self) {
        std::thread::sleep(Duration::from_millis(2100));
        self.run(&[]);
    }
}

/// Flips the first bit of the first entry with `tag`, or of the file.
fn damage(pack: &Path, tag: Option<&[u8; 4]>) {
    let mut open = Pack::open_file(pack, Backend::Auto).unwrap();
    let entry = open.entries().map(Result::unwrap).find(|it| Some(&it.tag().0) == tag);
    let mut bytes = fs::read(pack).unwrap();
    bytes[tag.map_or(0, |_| entry.unwrap().range().start as usize)] ^= 1;
    fs::write(pack, bytes).unwrap();
}

#[test]
fn one_changed_weight_replaces_the_pack_and_a_new_date_does_not() {
    let model = Model::wide(1024);
    model.settle();
    let (before, first) = (model.run(&[]).0, model.pack());
    model.weights().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!((model.run(&[]), model.pack()), ((before.clone(), String::new()), first.clone()));

    model.tune();
    let (after, notes) = model.run(&[]);
    assert!(after != before && notes.contains(&format!("removed {}", text(&first))), "{notes}");
    assert_ne!(model.pack(), first);
    assert_eq!(model.kept("sources").len(), 1);
}

#[test]
fn a_superseded_pack_stays_while_another_process_runs_it() {
    for by_its_own_name in [false, true] {
        let model = Model::new("llama2");
        let (_, first) = (model.run(&[]), model.pack());
        let name = if by_its_own_name { text(&first) } else { model.path() };
        let mut chat = model.pi2.command(&["chat", name, "-n", "1"]).spawn().unwrap();
        chat.stdin.as_ref().unwrap().write_all(b"hello\n").unwrap();
        chat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

        model.tune();
        model.run(&[]);
        assert_eq!(model.kept("packs").len(), 2);
        assert!(chat.wait_with_output().unwrap().status.success());
        model.run(&[]);
        assert_ne!(model.pack(), first);
    }
}

#[test]
fn the_pack_of_a_source_that_is_gone_stays() {
    let (model, other) = (Model::new("llama2"), Fixture::load("qwen3").write());
    let (right, pack) = (model.run(&[]).0, model.pack());
    fs::remove_file(model.folder.path().join("model.safetensors")).unwrap();
    model.pi2.error(&["run", model.path(), PROMPT], "no model.safetensors");
    model.pi2.ok(&["run", text(other.path()), PROMPT, "-n", "1"], "");
    assert_eq!(model.pi2.json(&["run", text(&pack), PROMPT, "-n", "4"])["logits_hash"], right);
}

#[test]
fn a_pack_of_the_first_release_goes_only_if_it_came_from_this_source() {
    let (model, nanoseconds) = (Model::new("llama2"), 1_700_000_000_123_456_000);
    let modified = SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds);
    model.weights().set_modified(modified).unwrap();
    let released = support::fixture_path("../packs/v1-biased.pi2");
    let id = Pack::open_file(&released, Backend::Auto).unwrap().id();
    let (packs, stem) = (model.pi2.home.join("packs"), model.folder.path().file_name().unwrap());
    fs::create_dir_all(&packs).unwrap();
    let [own, namesake] = [nanoseconds, nanoseconds + 1000].map(|time| {
        let path = packs.join(format!("{}-q4-{:016x}.pi2", stem.display(), id ^ time));
        fs::write(&path, fs::read(&released).unwrap()).unwrap();
        path
    });
    model.run(&[]);
    assert!(!own.exists() && namesake.exists());
}

#[test]
fn a_recorded_source_is_not_read_again_until_it_is_written() {
    let model = Model::wide(1024);
    model.settle();
    // Only the record leads to a pack of another name.
    let (pack, record) = (model.pack(), model.kept("sources").remove(0));
    let name = pack.file_name().unwrap().to_str().unwrap();
    fs::write(&record, fs::read_to_string(&record).unwrap().replace(name, "moved.pi2")).unwrap();
    fs::rename(&pack, pack.with_file_name("moved.pi2")).unwrap();
    let (before, notes) = model.run(&[]);
    assert_eq!(notes, "");
    model.tune();
    assert_ne!(model.run(&[]).0, before);
}

#[test]
fn a_source_that_changes_during_its_conversion_gives_no_pack() -> Result<()> {
    let model = Model::wide(1024);
    let (source, pack) = (Source::open(model.folder.path())?, model.folder.path().join("m.pi2"));
    let recipe = Recipe::new(&source, &Options { no_calibration: true, ..Options::default() })?;
    model.weights().set_modified(SystemTime::UNIX_EPOCH)?;
    Conversion::new(&source, recipe.clone())?.write(&pack)?;
    fs::remove_file(&pack)?;
    model.tune();
    let error = Conversion::new(&source, recipe)?.write(&pack).unwrap_err();
    assert!(error.to_string().contains("changed while") && !pack.exists(), "{error}");
    Ok(())
}

#[test]
fn a_damaged_pack_is_named_and_made_again() {
    let model = Model::new("llama2");
    let (right, pack) = (model.run(&[]).0, model.pack());
    let sound = fs::read(&pack).unwrap();
    // With no cache, the FFN's weights are first read in mid-run.
    for tag in [None, Some(b"modl"), Some(b"text"), Some(b"matx"), Some(b"NEUR")] {
        damage(&pack, tag);
        let (hash, notes) = model.run(&["--cache", "0"]);
        assert!(notes.contains(&format!("{} is damaged", text(&pack))), "{notes}");
        assert!(hash == right && fs::read(&pack).unwrap() == sound);
    }

    // A chat has taken its input by then, so it cannot start again.
    damage(&pack, Some(b"NEUR"));
    let chat = model.pi2.output(&["chat", model.path(), "--cache", "0"], "hello\n");
    let notes = String::from_utf8(chat.stderr).unwrap();
    assert!(chat.status.code() == Some(1) && notes.contains("run the command again"), "{notes}");
    assert!(fs::read(&pack).unwrap() == sound);
}

#[test]
fn verify_and_inspect_take_a_folder_or_a_hub_id() {
    let model = Model::new("llama2");
    let hub = model.folder.path().join("hub");
    let commit = "a".repeat(40);
    let snapshot = hub.join("models--owner--name/snapshots").join(&commit);
    fs::create_dir_all(snapshot.parent().unwrap()).unwrap();
    fs::rename(Fixture::load("qwen3").write().keep(), snapshot).unwrap();
    let json = |command: &str, name: &str| {
        let mut command = model.pi2.command(&[command, name, "--quant=q8", "--json"]);
        let output = command.env("HF_HUB_CACHE", &hub).env("HF_HUB_OFFLINE", "1").output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    };
    for (name, family) in [(model.path(), "llama"), (&format!("owner/name@{commit}"), "qwen3")] {
        let report = json("inspect", name);
        assert!(report["model"]["family"] == family && report["notes"]["quant"] == "q8");
        assert_eq!(json("verify", name)["sound"], true);
        model.kept("packs").iter().for_each(|pack| damage(pack, Some(b"NEUR")));
        assert_eq!(json("verify", name)["sound"], false);
    }
}

#[test]
fn verify_fails_for_a_damaged_pack_even_if_nobody_reads_its_output() {
    let model = Model::new("llama2");
    model.run(&[]);
    let status = || {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = model.pi2.command(&["verify", text(&model.pack()), "--json"]);
        command.stdout(writer).output().unwrap().status.code()
    };
    assert_eq!(status(), Some(0));
    damage(&model.pack(), Some(b"NEUR"));
    assert_eq!(status(), Some(1));
}

/// Signals `child`, or its group, once it is writing to `folder`. Returns when every process that
/// shares its standard error has ended.
fn interrupt(mut child: Child, folder: &Path, signal: libc::c_int, group: bool) {
    let is_writing = |file: fs::DirEntry| file.path().extension() == Some("partial".as_ref());
    while !folder.read_dir().into_iter().flatten().flatten().any(is_writing) {
        assert!(child.try_wait().unwrap().is_none(), "it ended by itself");
        std::thread::sleep(Duration::from_millis(1));
    }
    let id = child.id() as libc::pid_t;
    // SAFETY: the child has not been waited for, so the id is still its own and its group's.
    assert_eq!(unsafe { libc::kill(if group { -id } else { id }, signal) }, 0);
    child.stderr.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
    assert!(!child.wait().unwrap().success());
}

#[test]
fn a_conversion_ends_with_its_parent_and_leaves_nothing() {
    let model = Model::wide(8192);
    let packs = model.pi2.home.join("packs");
    for (signal, group) in [(libc::SIGTERM, false), (libc::SIGKILL, false), (libc::SIGTERM, true)] {
        let child = model.pi2.command(&["run", model.path(), "hi"]).process_group(0).spawn();
        interrupt(child.unwrap(), &packs, signal, group);
        assert_eq!(model.kept("packs"), [] as [PathBuf; 0], "signal {signal}");
    }
    let [pack, gguf] = ["m.pi2", "m.gguf"].map(|name| packs.join(name));
    for args in [["convert", model.path(), "-o", text(&pack)], ["synth", "7b", "-o", text(&gguf)]] {
        let layers = (args[0] == "synth").then_some("--layers=2");
        let child = model.pi2.command(&args).args(layers).spawn();
        interrupt(child.unwrap(), &packs, libc::SIGTERM, false);
        assert_eq!(model.kept("packs"), [] as [PathBuf; 0], "{args:?}");
    }
}

#[test]
fn a_conversion_keeps_within_the_budget_when_that_changes_no_weight() {
    // With attention so wide, measuring the loss takes far more than running does.
    let mut fixture = Fixture::load("llama2");
    for (key, size) in [("num_attention_heads", 16), ("num_key_value_heads", 16), ("head_dim", 256)]
    {
        fixture.configs[0][key] = size.into();
    }
    for (name, shape, ..) in fixture.tensors.iter_mut().filter(|it| it.0.contains("self_attn")) {
        shape[usize::from(name.contains("o_proj"))] = 4096;
    }
    let [roomy, short] = [(); 2].map(|()| Model::of(&fixture));
    let options = ["--quant=q8", "--threads=1"];
    let (right, notes) = roomy.run(&options);
    assert!(notes.contains("KL divergence"), "{notes}");

    let output = short.pi2.output(&["run", short.path(), "hi", options[0], "--memory=1M"], "");
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(notes.contains("for this and later") && !notes.contains("KL divergence"), "{notes}");
    assert_eq!(short.run(&options), (right, String::new()));
}

#[test]
fn a_conversion_that_must_pass_the_budget_says_by_how_much_and_gives_the_same_pack() {
    let [short, roomy] = [(); 2].map(|()| Model::wide(4096));
    let (_, notes) = short.pi2.ok(&["run", short.path(), "hi", "-n", "1", "--memory=80M"], "");
    let figure = notes.split_once("takes up to ").and_then(|it| it.1.split_once(" MiB"));
    let most = figure.expect(&notes).0.parse::<u64>().unwrap() << 20;

    let peak = roomy.pi2.peak_memory(&["run", roomy.path(), "hi", "-n", "1"]);
    assert!((most / 3..most).contains(&peak), "{} of {}", Size(peak), Size(most));
    assert!(fs::read(short.pack()).unwrap() == fs::read(roomy.pack()).unwrap());
}

#[test]
fn a_conversion_knows_its_memory_and_checks_that_it_is_there() -> Result<()> {
    let model = Model::wide(4096);
    let source = Source::open(model.folder.path())?;
    let options = Options { quant: Some(Quant::Q4), ..Options::default() };
    let conversion = Conversion::new(&source, Recipe::new(&source, &options)?)?;
    let Size(needed) = conversion.memory();
    conversion.check_memory(Some(Size(needed)))?;
    let error = conversion.check_memory(Some(Size(needed - 1))).unwrap_err().to_string();
    assert!(error.contains("is available; give --no-calibration"), "{error}");
    Ok(())
}
