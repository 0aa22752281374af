//! The `pi2` command at a terminal, and under signals.

#![cfg(target_os = "linux")]

mod support;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::ptr::null_mut;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGTERM};
use serde_json::Value;
use support::{Fixture, PROMPT, Setup, text};

/// The model has no end token, so an answer goes on for as long as it may.
fn setup(family: &str) -> Setup {
    let mut fixture = Fixture::load(family);
    fixture.configs[0]["max_position_embeddings"] = 200_000.into();
    Setup::of(&fixture)
}

/// Writes JSON and a trace.
fn command(setup: &Setup, name: &str, args: &[&str]) -> Command {
    let trace = setup.file("trace.json", "");
    let common = [name, text(&setup.pack), "--json", "--trace", &trace, "-t", "1"];
    setup.pi2.command(&[&common, args].concat())
}

fn send(child: &Child, signal: i32) {
    // SAFETY: the child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as _, signal) }, 0);
}

/// The JSON of a run that ends by `signal`, or else well, and leaves a whole trace.
fn outcome(setup: &Setup, child: Child, signal: Option<i32>) -> Value {
    let output = child.wait_with_output().unwrap();
    let status = output.status;
    assert!(status.signal() == signal && (signal.is_some() || status.success()), "{output:?}");
    let trace = fs::read(setup.folder.path().join("trace.json")).unwrap();
    let events: Vec<Value> = serde_json::from_slice(&trace).unwrap();
    assert!(events.iter().any(|event| event["name"] == "layer"));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Waits until the model has done some work.
fn wait_for_work(setup: &Setup, child: &mut Child) {
    while fs::metadata(setup.folder.path().join("trace.json")).unwrap().len() < 30_000 {
        assert!(child.try_wait().unwrap().is_none());
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_signal_leaves_the_json_and_the_trace_of_what_was_finished() {
    let setup = setup("llama2");
    let file = setup.file("text.txt", PROMPT.repeat(20_000));
    for (name, args, count) in [
        ("run", &["hi", "-n", "100000"][..], "decode_tokens"),
        ("bench", &["-p", "8", "-r", "10000000"], "prefill_tokens"),
        ("bench", &["-p", "0", "-r", "100000"], "decode_tokens"),
        ("perplexity", &[&file, "--ctx", "8"], "chunks"),
    ] {
        for signal in [SIGINT, SIGTERM] {
            let mut child = command(&setup, name, args).spawn().unwrap();
            drop(child.stdin.take());
            wait_for_work(&setup, &mut child);
            send(&child, signal);
            let report = outcome(&setup, child, Some(signal));
            // Nothing is set aside for the repetitions or the text to come.
            assert!(report["peak_rss_bytes"].as_u64() < Some(100 << 20), "{report}");
            assert!(
                report["ending"] == "interrupted" && report[count].as_u64() > Some(0),
                "{report}"
            );
        }
    }
}

#[test]
fn a_signal_leaves_the_turns_of_a_piped_chat() {
    let setup = setup("llama2");
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        let mut child = command(&setup, "chat", &["-n", "2"]).spawn().unwrap();
        let (mut input, notes) = (child.stdin.take().unwrap(), child.stderr.take().unwrap());
        input.write_all(b"one\n").unwrap();
        Screen::of(notes).wait_for("token limit");
        send(&child, signal);
        assert_eq!(read(&outcome(&setup, child, Some(signal))).len(), 1);
    }

    let mut child = command(&setup, "chat", &["--ctx", "100000"]).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(b"one\ntwo\n").unwrap();
    wait_for_work(&setup, &mut child);
    send(&child, SIGTERM);
    let chat = outcome(&setup, child, Some(SIGTERM));
    assert_eq!((read(&chat).len(), &chat["ending"]), (1, &"interrupted".into()));
}

/// The tokens that each turn read.
fn read(chat: &Value) -> Vec<u64> {
    let turns = chat["turns"].as_array().unwrap();
    turns.iter().map(|turn| turn["prefill_tokens"].as_u64().unwrap()).collect()
}

/// What a process shows.
struct Screen(Receiver<u8>);

impl Screen {
    fn of(mut source: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = source.read(&mut bytes) {
                bytes[..count].iter().for_each(|&byte| _ = sender.send(byte));
            }
        });
        Self(receiver)
    }

    fn wait_for(&self, text: &str) {
        let mut seen = Vec::new();
        while !seen.ends_with(text.as_bytes()) {
            let byte = self.0.recv_timeout(Duration::from_secs(120));
            seen.push(byte.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&seen))));
        }
    }
}

/// A chat with its standard output piped, at its first prompt.
fn chat_at_a_terminal(setup: &Setup, args: &[&str]) -> (Child, File, Screen) {
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: the call writes two new descriptors, which nothing else owns.
    let (keyboard, terminal) = unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut()), 0);
        (File::from_raw_fd(ours), File::from_raw_fd(theirs))
    };
    let mut command = command(setup, "chat", args);
    command.env("TERM", "xterm").stdin(terminal.try_clone().unwrap()).stderr(terminal);
    let (child, screen) = (command.spawn().unwrap(), Screen::of(keyboard.try_clone().unwrap()));
    screen.wait_for("> ");
    (child, keyboard, screen)
}

/// The template's tokens around one message.
const FRAME: u64 = 5;

#[test]
fn pasted_text_arrives_whole_and_history_brings_it_back() {
    let setup = setup("llama2");
    let (child, mut keyboard, screen) = chat_at_a_terminal(&setup, &["--ctx", "8192", "-n", "1"]);
    for keys in [
        &("x".repeat(4500) + "\r"),
        "/clear\r\x1b[200~one\r\ttwo\rthree\x1b[201~\r",
        "/clear\ra\\\rb\tcX\x7f\r",
        // Up twice passes "/clear".
        "/clear\r\x1b[A\x1b[A!\r",
    ] {
        keyboard.write_all(keys.as_bytes()).unwrap();
        screen.wait_for("token limit");
        screen.wait_for("> ");
    }
    keyboard.write_all(b"\x04").unwrap();
    // Each later turn reuses "u:".
    let later = ["one\n\ttwo\nthree", "a\nb\tc", "b\tc!"].map(|text| FRAME + text.len() as u64 - 2);
    let expected = [&[FRAME + 4500], &later[..]].concat();
    assert_eq!(read(&outcome(&setup, child, None)), expected);
}

#[test]
fn a_long_line_pasted_during_an_answer_is_not_cut() {
    let setup = setup("llama2");
    let (mut child, mut keyboard, screen) = chat_at_a_terminal(&setup, &["--ctx", "100000"]);
    keyboard.write_all(b"hi\r").unwrap();
    wait_for_work(&setup, &mut child);
    let mut typist = keyboard.try_clone().unwrap();
    let keys = format!("/clear\r{}\r", "x".repeat(4500));
    thread::spawn(move || typist.write_all(keys.as_bytes()));
    screen.wait_for(&"x".repeat(2000));
    send(&child, SIGINT);
    screen.wait_for("[interrupted]");
    // The second answer is under way once the trace has grown by more than its prompt's layers.
    let size = || fs::metadata(setup.folder.path().join("trace.json")).unwrap().len();
    let before = size();
    while size() < before + 100_000 {
        thread::sleep(Duration::from_millis(5));
    }
    send(&child, SIGTERM);
    assert_eq!(read(&outcome(&setup, child, Some(SIGTERM)))[1], FRAME + 4500 - 2);
}

#[test]
fn leaving_at_the_prompt_keeps_the_turns_and_restores_the_terminal() {
    let setup = setup("llama2");
    for signal in [SIGINT, SIGTERM] {
        let (child, mut keyboard, screen) = chat_at_a_terminal(&setup, &["-n", "1"]);
        keyboard.write_all(b"hi\r").unwrap();
        screen.wait_for("token limit");
        screen.wait_for("> ");
        match signal {
            SIGINT => keyboard.write_all(b"\x03").unwrap(),
            _ => send(&child, signal),
        }
        assert_eq!(read(&outcome(&setup, child, Some(signal))), [FRAME + 2]);
        screen.wait_for("\x1b[?2004l");
        // SAFETY: `termios` is plain integers, and the call only writes to it.
        let mode = unsafe {
            let mut mode: libc::termios = std::mem::zeroed();
            assert_eq!(libc::tcgetattr(keyboard.as_raw_fd(), &mut mode), 0);
            mode.c_lflag
        };
        let usual = libc::ICANON | libc::ECHO | libc::ISIG;
        assert_eq!(mode & usual, usual);
    }
}
