//! The runtime against damaged packs, hostile sizes, signals and full disks.

#![cfg(unix)]

mod support;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use pi2_io::{Backend, Entry, Pack};
use pi2_runtime::model::{Model, Options};
use pi2_runtime::pack::ModelFile;
use pi2_runtime::size::{CacheSize, Size};
use serde_json::{Value, json};
use support::{Fixture, PROMPT, Setup, backends, text};

fn entries(pack: &Path) -> Vec<Entry> {
    Pack::open_file(pack, Backend::Auto).unwrap().entries().map(Result::unwrap).collect()
}

fn entry(pack: &Path, tag: &[u8; 4], index: u32) -> std::ops::Range<usize> {
    let found = entries(pack).into_iter().find(|it| (&it.tag().0, it.index()) == (tag, index));
    let range = found.unwrap().range();
    range.start as usize..range.end as usize
}

fn names(folder: &Path) -> Vec<String> {
    let files = fs::read_dir(folder).unwrap();
    files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
}

/// With no cache, so that every token reads the pack.
fn load(file: ModelFile) -> Result<Model> {
    let cache = Some(CacheSize::Bytes(Size(0)));
    Model::load(
        file,
        Options { threads: 1, cache, memory: Some(Size(1 << 40)), ..Options::new(32) },
    )
}

/// The logits after a prompt, and after one more token.
fn logits(model: &mut Model, prompt: &[u32]) -> Result<Vec<f32>> {
    model.truncate(0);
    let first = model.feed(prompt, Some(pi2_sched::Path::Prefill))?.to_vec();
    Ok([&first[..], model.feed(&[7], Some(pi2_sched::Path::Decode))?].concat())
}

/// Flips a bit of every `step`th byte of a whole model's pack, and cuts it at each of those.
fn damage_every(step: usize) {
    let setup = Setup::new("predicted_llama");
    let run = || {
        let mut file = ModelFile::open(&setup.pack, Backend::Buffered)?;
        let prompt = file.tokenizer()?.encode_plain("Any text")?;
        logits(&mut load(file)?, &prompt)
    };
    let (right, bytes) = (run().unwrap(), fs::read(&setup.pack).unwrap());
    let (file, mut noticed) = (File::options().write(true).open(&setup.pack).unwrap(), 0);
    for at in (0..bytes.len()).step_by(step) {
        file.write_all_at(&[bytes[at] ^ 1 << (at % 8)], at as u64).unwrap();
        match run() {
            Ok(logits) => assert!(logits == right, "byte {at} changed the logits"),
            Err(_) => noticed += step,
        }
        file.write_all_at(&bytes[at..=at], at as u64).unwrap();
    }
    assert!(noticed > bytes.len() / 2, "only {noticed} bytes of {} mattered", bytes.len());
    for length in (0..bytes.len()).step_by(step).rev() {
        file.set_len(length as u64).unwrap();
        assert!(run().is_err(), "{length} bytes were enough");
    }
}

#[test]
fn a_flipped_byte_or_a_cut_gives_an_error_or_the_same_logits() {
    damage_every(251);
}

#[test]
#[ignore = "takes minutes"]
fn so_does_every_byte() {
    damage_every(1);
}

#[test]
fn a_pack_cut_or_replaced_during_a_run_gives_an_error_or_the_same_logits() {
    let setup = Setup::new("llama2");
    let ours = fs::read(&setup.pack).unwrap();
    let mut fixture = Fixture::load("llama2");
    fixture.tensors.iter_mut().for_each(|tensor| tensor.3 *= 0.5);
    let theirs = fs::read(Setup::of(&fixture).pack).unwrap();
    for io in backends(&setup.pack) {
        fs::write(&setup.pack, &ours).unwrap();
        let mut model = load(ModelFile::open(&setup.pack, io.parse().unwrap()).unwrap()).unwrap();
        let right = logits(&mut model, &[1, 2, 3]).unwrap();
        for contents in [&ours[..0], &ours[..ours.len() / 2], &theirs] {
            fs::write(&setup.pack, contents).unwrap();
            assert!(logits(&mut model, &[1, 2, 3]).is_err(), "{io}");
            fs::write(&setup.pack, &ours).unwrap();
            assert!(logits(&mut model, &[1, 2, 3]).unwrap() == right, "{io}");
        }
        // A conversion replaces it by a rename, which leaves the open file as it was.
        fs::rename(setup.file("other.pi2", &theirs), &setup.pack).unwrap();
        assert!(logits(&mut model, &[1, 2, 3]).unwrap() == right, "{io}");
    }
}

#[test]
fn embeddings_stay_on_flash_when_memory_is_short_and_each_row_is_checked() {
    let setup = Setup::new("llama2");
    let open = || ModelFile::open(&setup.pack, Backend::Buffered).unwrap();
    let mut short = load(open()).unwrap();
    let mut roomy = Model::load(open(), Options { cache: None, ..*short.options() }).unwrap();
    assert!(short.budget().resident < roomy.budget().resident);
    let right = logits(&mut roomy, &[1, 2, 3]).unwrap();
    assert!(logits(&mut short, &[1, 2, 3]).unwrap() == right);

    let mut matrices = open().manifest.matrices.into_iter();
    let table = matrices.position(|it| it.role == pi2_runtime::spec::Dense::Embedding).unwrap();
    let last = entry(&setup.pack, b"matx", table as u32).end - 1;
    let byte = fs::read(&setup.pack).unwrap()[last];
    let file = File::options().write(true).open(&setup.pack).unwrap();
    file.write_all_at(&[!byte], last as u64).unwrap();
    let token = short.spec().vocabulary as u32 - 1;
    let error = logits(&mut short, &[token]).unwrap_err().to_string();
    assert!(error.contains(&format!("embedding of token {token} has changed")), "{error}");
    assert!(logits(&mut short, &[1, 2, 3]).unwrap() == right);
}

#[test]
fn verify_names_every_damaged_part() {
    let setup = Setup::new("mixtral");
    let bytes = fs::read(&setup.pack).unwrap();
    let damaged = |places: &[usize]| {
        let mut bytes = bytes.clone();
        places.iter().for_each(|&at| bytes[at] ^= 1);
        setup.file("damaged.pi2", bytes)
    };
    let start = |tag, index| entry(&setup.pack, tag, index).start;
    let parts = [
        (start(b"NEUR", 6), "the weights of expert 2 in layer 1"),
        (start(b"matx", 0), "the embeddings"),
        (start(b"text", 0), "the tokenizer"),
    ];
    for (at, part) in parts.into_iter().chain([(20, "header"), (bytes.len() - 1, "directory")]) {
        setup.pi2.error(&["verify", &damaged(&[at])], part);
    }
    setup.pi2.error(&["verify", &setup.file("cut.pi2", &bytes[..5000])], "truncated to 5000");

    let output = setup.pi2.output(&["verify", &damaged(&parts.map(|it| it.0)), "--json"], "");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let found: Vec<_> =
        report["damaged"].as_array().unwrap().iter().map(|it| &it["part"]).collect();
    assert_eq!((output.status.code(), json!(found)), (Some(1), json!(parts.map(|it| it.1))));
    assert_eq!(setup.pi2.json(&["verify", text(&setup.pack)])["sound"], true);
}

#[test]
fn a_predictor_from_another_checkpoint_is_never_used() {
    let (setup, mut fixture) = (Setup::new("predicted_llama"), Fixture::load("predicted_llama"));
    let hash = || {
        let run = setup.pi2.json(&["run", text(setup.folder.path()), PROMPT, "-n", "4"]);
        run["logits_hash"].clone()
    };
    let before = hash();
    let last = fixture.tensors.len() - 1;
    fixture.tensors[last].3 *= -1.0;
    let other = Setup::of(&fixture);

    // Not when it is copied into the pack.
    let (mut ours, theirs) = (fs::read(&setup.pack).unwrap(), fs::read(&other.pack).unwrap());
    ours[entry(&setup.pack, b"PRED", 1)].copy_from_slice(&theirs[entry(&other.pack, b"PRED", 1)]);
    let mixed = setup.file("mixed.pi2", ours);
    setup.pi2.error(&["run", &mixed, PROMPT], "checksum");
    setup.pi2.error(&["verify", &mixed], "the FFN predictor of layer 1");

    // Nor from the cache, once the folder holds another model.
    setup.file(
        "model.safetensors",
        fs::read(other.folder.path().join("model.safetensors")).unwrap(),
    );
    assert_ne!(hash(), before);

    fixture.tensors[last].1[0] = 128;
    setup.pi2.error(&["run", text(fixture.write().path()), "hi"], "predictor.fc2.weight` has the");
}

#[test]
fn enormous_sizes_are_refused_in_little_memory() {
    let setup = Setup::new("mixtral");
    let refused = |args: &[&str], expected: &str| {
        setup.pi2.error(args, expected);
        let peak = setup.pi2.peak_memory(args);
        assert!(peak < 100_000_000, "{args:?} took {peak} bytes");
    };
    let keys = "num_hidden_layers num_local_experts vocab_size hidden_size intermediate_size \
        head_dim num_attention_heads";
    for key in keys.split(' ') {
        for claim in [1_u64 << 24, 1 << 62] {
            let mut config = Fixture::load("mixtral").configs.remove(0);
            (config["head_dim"], config[key]) = (16.into(), claim.into());
            setup.file("config.json", config.to_string());
            refused(&["run", text(setup.folder.path()), "hi"], &claim.to_string());
        }
    }
    setup.file("config.json", "[".repeat(100_000));
    refused(&["run", text(setup.folder.path()), "hi"], "config.json");

    let (pack, long) = (text(&setup.pack), setup.file("long.txt", "many words ".repeat(1 << 20)));
    refused(&["run", pack, "--file", &long], "the context holds 256");
    let endless = setup.file("endless.txt", "many words ".repeat(1 << 21));
    refused(&["run", pack, "--file", &endless], "over the limit of 16");

    let mut fixture = Fixture::load("mixtral");
    fixture.configs[0]["max_position_embeddings"] = 16_000_000.into();
    let large = Setup::of(&fixture);
    refused(&["run", text(&large.pack), "hi", "--ctx", "16000000", "--memory", "1G"], "--ctx sets");
}

#[test]
fn a_longer_text_costs_no_more_than_the_chunks_scored() {
    let setup = Setup::new("llama2");
    let [short, long] = [10, 400_000].map(|repeats| {
        let file = setup.file("text.txt", PROMPT.repeat(repeats));
        setup.pi2.json(&["perplexity", text(&setup.pack), &file, "--ctx", "64", "--chunks", "2"])
    });
    assert_eq!(short["logits_hash"], long["logits_hash"]);
    let [short, long] = [short, long].map(|run| run["peak_rss_bytes"].as_u64().unwrap());
    assert!(long < short + (8 << 20), "{long} bytes against {short}");
}

#[test]
fn a_killed_conversion_leaves_the_old_pack_or_the_new() {
    let setup = Setup::new("relu_llama");
    let (new, old) = (fs::read(&setup.pack).unwrap(), fs::read(Setup::new("opt").pack).unwrap());
    let args = ["convert", text(setup.folder.path()), "-o", text(&setup.pack)];
    let partial = || names(setup.folder.path()).iter().any(|name| name.ends_with(".partial"));
    // Ever later, until one finishes.
    for round in 0.. {
        fs::write(&setup.pack, &old).unwrap();
        let mut child = setup.pi2.command(&args).spawn().unwrap();
        std::thread::sleep(Duration::from_micros(500).mul_f64(1.4_f64.powi(round)));
        child.kill().unwrap();
        let (finished, left) = (child.wait().unwrap().success(), fs::read(&setup.pack).unwrap());
        assert!(left == new || left == old && !finished, "round {round}");
        if finished {
            break;
        }
    }
    assert!(!partial(), "the last conversion clears up after the others");
}

#[test]
fn two_conversions_to_one_path_leave_one_of_their_packs() {
    let setups = ["llama2", "qwen3"].map(Setup::new);
    let (pi2, output) = (&setups[0].pi2, setups[0].folder.path().join("both.pi2"));
    let children = setups.each_ref().map(|setup| {
        pi2.command(&["convert", text(setup.folder.path()), "-o", text(&output)]).spawn().unwrap()
    });
    assert_eq!(children.map(|child| child.wait_with_output().unwrap().status.success()), [true; 2]);
    let left = fs::read(output).unwrap();
    assert!(setups.iter().any(|setup| fs::read(&setup.pack).unwrap() == left));
}

/// A limit on the size of files fails a write as a full disk does, and needs no privileges.
#[test]
fn a_full_disk_says_what_to_do_and_spares_the_old_pack() {
    use std::os::unix::process::CommandExt;

    let setup = Setup::new("llama2");
    let (old, files) = (fs::read(&setup.pack).unwrap(), names(setup.folder.path()));
    for room in [0, old.len() / 2, old.len() - 1] {
        let mut command =
            setup.pi2.command(&["convert", text(setup.folder.path()), "-o", text(&setup.pack)]);
        let limit = libc::rlimit { rlim_cur: room as _, rlim_max: room as _ };
        // SAFETY: `setrlimit` is a plain system call, which a forked child may make.
        unsafe {
            command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_FSIZE, &limit) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            })
        };
        let output = command.output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && stderr.contains("free some space"), "{stderr}");
        assert!(fs::read(&setup.pack).unwrap() == old);
        assert_eq!(names(setup.folder.path()).len(), files.len());
    }
}

#[test]
fn ctrl_c_stops_the_answer_and_not_the_chat() {
    use std::io::{Read, Write};

    // The model has no end token, so an answer goes on for the whole context.
    let mut fixture = Fixture::load("llama2");
    fixture.configs[0]["max_position_embeddings"] = 200_000.into();
    let setup = Setup::of(&fixture);
    let (mut output, writer) = std::io::pipe().unwrap();
    let mut command = setup.pi2.command(&["chat", text(&setup.pack), "--ctx", "200000", "-t", "1"]);
    let mut child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    drop(command);
    let mut next_byte = || {
        let mut byte = [0];
        output.read_exact(&mut byte).expect("the chat ended");
        byte[0]
    };
    for message in ["one\n", "two\n"] {
        child.stdin.as_mut().unwrap().write_all(message.as_bytes()).unwrap();
        let mut seen = vec![next_byte()];
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(child.id() as _, libc::SIGINT) }, 0);
        while !seen.ends_with(b"[interrupted]\n") {
            seen.push(next_byte());
        }
    }
    assert!(child.wait().unwrap().success());
}

#[test]
fn files_as_people_save_them_give_the_clean_result() {
    let (setup, prompt) = (Setup::new("llama2"), "Un café,\ns'il vous plaît");
    let right = &setup.run(&[prompt])["logits_hash"];
    let windows = |text: &str| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let utf16 = |text: &str| windows(text).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let utf8 = |text: &str| windows(text).into_bytes();
    for encode in [&utf8 as &dyn Fn(&str) -> Vec<u8>, &utf16] {
        let parent = support::scratch();
        let folder = parent.path().join("mon modèle (1)");
        fs::rename(Fixture::load("llama2").write().keep(), &folder).unwrap();
        fs::write(folder.join("ma requête.txt"), prompt).unwrap();
        for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "ma requête.txt"] {
            let path = folder.join(name);
            fs::write(&path, encode(&fs::read_to_string(&path).unwrap())).unwrap();
        }
        let file = folder.join("ma requête.txt");
        let run = setup.pi2.json(&["run", text(&folder), "-n", "12", "--file", text(&file)]);
        assert_eq!(&run["logits_hash"], right);
    }
    let latin1 = setup.file("latin1.txt", b"caf\xe9");
    setup.pi2.error(&["run", text(&setup.pack), "--file", &latin1], "UTF-8");
}

#[test]
fn names_from_a_model_cannot_command_the_terminal() {
    let (pi2, name) = (support::Pi2 { home: "unused".into() }, "\u{1b}[2J\u{9b}\"\n\u{7}");
    let (mut tensor, mut family) = (Fixture::load("llama2"), Fixture::load("llama2"));
    tensor.tensors.push((name.into(), vec![4], 0.0, 1.0));
    family.configs[0]["model_type"] = name.into();
    for fixture in [tensor, family] {
        let line = pi2.error(&["run", text(fixture.write().path()), "hi"], "[2J");
        assert!(!line.trim_end_matches('\n').contains(char::is_control), "{line:?}");
    }
}
