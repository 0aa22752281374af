//! Peak memory stays within `--memory`, however long the input or the run.

#![cfg(target_os = "linux")]

mod support;

use std::fs::{self, File};
use std::io::Write;

use support::{Fixture, Setup, text};

/// A tiny model with room for long texts, whose window keeps them quick.
fn setup() -> Setup {
    let mut fixture = Fixture::load("mistral");
    fixture.configs[0]["max_position_embeddings"] = 131_072.into();
    Setup::of(&fixture)
}

/// Writes it piece by piece, as a child's peak starts from this process's memory.
fn repeated(setup: &Setup, piece: &str, bytes: usize) -> String {
    let (path, piece) = (setup.file("input.txt", ""), piece.repeat(1000));
    let mut file = File::create(&path).unwrap();
    (0..bytes.div_ceil(piece.len())).for_each(|_| file.write_all(piece.as_bytes()).unwrap());
    path
}

/// Runs in `memory` MiB, with the file `input`, and returns the exit status and the notes.
#[expect(clippy::zombie_processes, reason = "wait4 reaps it")]
fn within(setup: &Setup, memory: u64, args: &[&str], input: &str) -> (i32, String) {
    let (notes, limit) = (setup.file("notes.txt", ""), format!("{memory}M"));
    let mut command = setup.pi2.command(&[args, &["--memory", &limit]].concat());
    command.stdin(File::open(input).unwrap()).stderr(File::create(&notes).unwrap());
    let child = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    // SAFETY: `rusage` is plain integers, and the call only writes to it and to the status.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        assert!(libc::wait4(child.id() as _, &mut status, 0, &mut usage) > 0);
        (status, usage)
    };
    let peak = usage.ru_maxrss as f64 / 1024.0;
    println!("{args:?} took {peak:.1} MiB of {memory}");
    assert!(peak <= memory as f64 && libc::WIFEXITED(status));
    (libc::WEXITSTATUS(status), fs::read_to_string(notes).unwrap())
}

/// Succeeds in the least memory that `pi2` accepts.
fn within_least(setup: &Setup, args: &[&str], input: &str) {
    let args = [args, &["--json", "--threads", "1"]].concat();
    let (status, notes) = within(setup, setup.pi2.smallest_memory(&args), &args, input);
    assert_eq!(status, 0, "{notes}");
}

#[test]
fn a_huge_prompt_is_refused() {
    let setup = setup();
    let run = ["run", text(&setup.pack)];
    for (piece, bytes, reason) in [
        ("many words ", 13 << 20, "the context holds 131072"),
        ("a,", 13 << 20, "the context holds 131072"),
        ("<|end|>", 13 << 20, "the context holds 131072"),
        ("x", 900 << 10, "without a space"),
    ] {
        let (status, notes) = within(&setup, 40, &run, &repeated(&setup, piece, bytes));
        assert!(status == 1 && notes.contains(reason), "{notes}");
    }
}

#[test]
fn a_long_chat() {
    let setup = setup();
    let input = repeated(&setup, "hi\n/clear\n", 20_000);
    within_least(&setup, &["chat", text(&setup.pack), "--ctx", "32", "-n", "2"], &input);
}

#[test]
fn many_long_samples() {
    let setup = setup();
    let args = ["run", text(&setup.pack), "hi", "--samples", "64", "-n", "1500"];
    within_least(&setup, &args, "/dev/null");
}

#[test]
fn a_long_trace() {
    let (setup, trace) = (setup(), "/dev/null");
    let args = ["bench", text(&setup.pack), "-p", "0", "-n", "4", "-r", "5000", "--trace", trace];
    within_least(&setup, &args, "/dev/null");
}

#[test]
fn a_long_text_to_score() {
    let setup = setup();
    let (pack, file) = (text(&setup.pack), repeated(&setup, "many words ", 4 << 20));
    // Scoring all of it would take too long. Too large a context is refused once it is encoded.
    let (_, notes) = within(&setup, 24, &["perplexity", pack, &file, "--ctx=131072"], "/dev/null");
    assert!(notes.contains("too small"), "{notes}");
    within_least(&setup, &["perplexity", pack, &file, "--ctx=64", "--chunks=100"], "/dev/null");
}

#[test]
fn the_first_probe() {
    let setup = setup();
    let (status, notes) = within(&setup, 64, &["plan", text(&setup.pack)], "/dev/null");
    assert!(status == 0 && notes.contains("measuring"), "{notes}");
}
