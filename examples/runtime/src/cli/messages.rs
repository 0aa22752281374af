//! A chat's messages, from a terminal or a pipe.

use std::io::{self, BufRead, IsTerminal, Read};

use anyhow::{Context, Result, ensure};

use super::generate::PROMPT_BYTES;
use super::terminal::Terminal;
use super::{note, signal};
use crate::size::Size;

/// Where messages come from.
pub(super) enum Messages {
    Typed(Box<Terminal>),
    Piped,
}

impl Messages {
    pub fn open() -> Result<Self> {
        Ok(match io::stdin().is_terminal() {
            true => Self::Typed(Terminal::open().context("cannot set up the terminal")?.into()),
            false => Self::Piped,
        })
    }

    /// The next message of at most `most` bytes, or none at the end of the input or after a signal.
    pub fn next(&mut self, most: u64) -> Result<Option<String>> {
        match self {
            Self::Typed(terminal) => read_typed(terminal, most),
            Self::Piped => signal::unless_stopped(move || read_piped(most))?.unwrap_or(Ok(None)),
        }
    }
}

fn refuse(most: u64) {
    note(format!("[not sent: it is over {}, too much for the context]", Size(most)));
}

fn read_typed(terminal: &mut Terminal, most: u64) -> Result<Option<String>> {
    let mut message = String::new();
    note("");
    while let Some(line) = terminal.line(if message.is_empty() { "> " } else { ".. " })? {
        let start = line.strip_suffix('\\');
        if message.len() as u64 <= most {
            message.extend(start.map_or([&line, ""], |start| [start, "\n"]));
        }
        if start.is_none() {
            if message.len() as u64 <= most {
                return Ok(Some(message));
            }
            refuse(most);
            message.clear();
        }
    }
    Ok(Some(message).filter(|message| (1..=most).contains(&(message.len() as u64))))
}

fn read_piped(most: u64) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        let (mut line, room) = (Vec::new(), most + 1 - message.len() as u64);
        let read = io::stdin().lock().take(room).read_until(b'\n', &mut line);
        if read.context("cannot read standard input")? as u64 == room {
            skip_message(&line)?;
            refuse(most);
            message.clear();
            continue;
        }
        if line.is_empty() {
            return Ok(Some(message).filter(|message| !message.is_empty()));
        }
        let line = str::from_utf8(&line).ok().filter(|line| !line.contains('\0'));
        let line = line.context("standard input is not UTF-8 text; save the messages as UTF-8")?;
        let line = line.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
        match line.strip_suffix('\\') {
            Some(start) => message.extend([start, "\n"]),
            None => return Ok(Some(message + line)),
        }
    }
}

/// Discards the rest of a message, whose last line so far is `line`.
fn skip_message(line: &[u8]) -> Result<()> {
    let mut continued = false;
    for (count, byte) in (0..).zip(line.chain(io::stdin().lock()).bytes()) {
        // The input may never end.
        ensure!(count < PROMPT_BYTES, "a message is over {}; shorten it", Size(PROMPT_BYTES));
        match byte.context("cannot read standard input")? {
            b'\n' if !continued => break,
            b'\r' => {}
            byte => continued = byte == b'\\',
        }
    }
    Ok(())
}
