//! Lines typed or pasted at a terminal, with editing and history.

use std::collections::VecDeque;
use std::io;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::history::{History, MemHistory};
use rustyline::{Behavior, Cmd, Config, Editor, KeyCode, KeyEvent, Modifiers};

use super::{note, signal, stdout};

/// The oldest lines are forgotten once the history has this many bytes.
const HISTORY_BYTES: usize = 256 << 10;
/// What a line costs beside its text.
const LINE_BYTES: usize = 64;

/// The terminal on standard input.
pub(super) struct Terminal {
    /// Away while it waits for a line, and for good if a signal came meanwhile.
    editor: Option<Editor<(), MemHistory>>,
    /// The bytes of each line in the history.
    remembered: VecDeque<usize>,
    mode: Mode,
}

impl Terminal {
    pub fn open() -> Result<Self> {
        // An editor that finds a terminal there takes over SIGINT, and misses it unless it runs on
        // the main thread. This one learns of a new window size at the next line.
        stdout::set_aside()?;
        let behavior = if cfg!(windows) { Behavior::PreferTerm } else { Behavior::Stdio };
        let config = Config::builder().behavior(behavior).build();
        let history = MemHistory::with_config(&config);
        let mut editor = Editor::with_history(config, history)?;
        editor.bind_sequence(KeyEvent(KeyCode::Tab, Modifiers::NONE), Cmd::SelfInsert(1, '\t'));
        let mode = Mode::current()?;
        mode.type_ahead();
        Ok(Self { editor: Some(editor), remembered: VecDeque::new(), mode })
    }

    /// The next line, which a paste can make several. There is none after Ctrl-D or a signal.
    pub fn line(&mut self, prompt: &'static str) -> Result<Option<String>> {
        loop {
            let Some(mut editor) = self.editor.take() else { return Ok(None) };
            stdout::show_on_terminal()?;
            self.mode.restore();
            let outcome = signal::unless_stopped(move || (editor.readline(prompt), editor))?;
            let Some((line, editor)) = outcome else { return Ok(None) };
            self.mode.type_ahead();
            stdout::set_aside()?;
            self.editor = Some(editor);
            match line {
                Ok(line) => return self.remember(&line).map(|()| Some(line)),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => signal::stop(),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    note("[that line is not UTF-8; type it again]");
                }
                Err(error) => return Err(error).context("cannot read the terminal"),
            }
        }
    }

    fn remember(&mut self, line: &str) -> Result<()> {
        let editor = self.editor.as_mut().filter(|_| line.len() + LINE_BYTES <= HISTORY_BYTES);
        let Some(history) = editor.map(Editor::history_mut) else { return Ok(()) };
        history.set_max_len(self.remembered.len() + 1)?;
        if history.add(line)? {
            self.remembered.push_back(line.len() + LINE_BYTES);
        }
        while self.remembered.iter().sum::<usize>() > HISTORY_BYTES {
            self.remembered.pop_front();
        }
        Ok(history.set_max_len(self.remembered.len())?)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // An editor that was abandoned has left its own mode, and bracketed paste, on.
        self.mode.restore();
        if cfg!(unix) && self.editor.is_none() {
            let _ = io::Write::write_all(&mut io::stdout(), b"\x1b[?2004l\n");
        }
    }
}

/// How the terminal was set up when the chat began.
#[cfg(unix)]
struct Mode(libc::termios);

#[cfg(unix)]
impl Mode {
    fn current() -> io::Result<Self> {
        // SAFETY: `termios` is plain integers, and the call only writes to it.
        unsafe {
            let mut mode = std::mem::zeroed();
            match libc::tcgetattr(libc::STDIN_FILENO, &mut mode) {
                0 => Ok(Self(mode)),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    /// Turns off the system's own line editing, which would cut what is pasted while the model
    /// loads or answers.
    fn type_ahead(&self) {
        Self(libc::termios { c_lflag: self.0.c_lflag & !libc::ICANON, ..self.0 }).restore();
    }

    fn restore(&self) {
        // SAFETY: the call only reads the settings.
        unsafe { libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, &self.0) };
    }
}

/// A console keeps keys, and not lines, until they are read.
#[cfg(not(unix))]
struct Mode;

#[cfg(not(unix))]
impl Mode {
    fn current() -> io::Result<Self> {
        Ok(Self)
    }

    fn type_ahead(&self) {}

    fn restore(&self) {}
}
