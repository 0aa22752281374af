//! A timeline in the JSON trace format that Perfetto and Chrome open.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pi2_io::{Clock, StdClock};
use pi2_sched::{Event, Stage};

const HEAD: &str = r#"[{"name":"process_name","ph":"M","pid":1,"args":{"name":"pi2"}}"#;

/// Spans are written as they end, so a long run takes no more memory than a short one.
#[derive(Debug)]
pub struct Trace(Mutex<io::Result<BufWriter<File>>>);

impl Trace {
    /// Starts the file.
    pub fn create(path: &Path) -> Result<Self> {
        // A slip of the hand must not replace a model.
        let mut start = Vec::new();
        if path.is_file() {
            let _ = File::open(path)
                .and_then(|file| file.take(HEAD.len() as u64).read_to_end(&mut start));
        }
        ensure!(
            HEAD.as_bytes().starts_with(&start),
            "{} exists and is not a trace; remove it or choose another name",
            path.display()
        );
        let file =
            File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        let mut out = BufWriter::new(file);
        // Viewers open a trace that lacks its end, as one killed while loading does.
        out.write_all(HEAD.as_bytes()).and_then(|()| out.flush())?;
        Ok(Self(Mutex::new(Ok(out))))
    }

    /// Records one of the engine's events.
    pub fn event(&self, event: Event) {
        let name = match event.stage {
            Stage::Call(pi2_sched::Path::Prefill) => "FFN, prefill",
            Stage::Call(_) => "FFN, decode",
            Stage::Predict => "predict",
            Stage::Wait => "wait for flash",
            Stage::Prefetch => "look ahead",
            _ => "other",
        };
        self.record(name, ("layer", event.layer.0 as usize), event.time);
    }

    /// Runs `work`, and records it if there is a trace.
    pub fn span<R>(
        trace: Option<&Self>,
        name: &'static str,
        detail: (&'static str, usize),
        work: impl FnOnce() -> R,
    ) -> R {
        let Some(trace) = trace else { return work() };
        let (start, result) = (StdClock.now(), work());
        trace.record(name, detail, start..StdClock.now());
        result
    }

    fn record(&self, name: &str, (key, value): (&str, usize), time: Range<Duration>) {
        let [start, length] = [time.start, time.end - time.start].map(|t| t.as_secs_f64() * 1e6);
        let span = format_args!(r#""name":"{name}","ts":{start:.3},"dur":{length:.3}"#);
        let rest = format_args!(r#""ph":"X","pid":1,"tid":1,"args":{{"{key}":{value}}}"#);
        self.write(|out| write!(out, ",\n{{{span},{rest}}}"));
    }

    fn write(&self, action: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Ok(Err(error)) = state.as_mut().map(action) {
            *state = Err(error);
        }
    }

    /// Ends the file, and reports the first write that failed.
    pub fn finish(&self) -> Result<()> {
        self.write(|out| out.write_all(b"]\n").and_then(|()| out.flush()));
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let state = std::mem::replace(&mut *state, Err(io::Error::other("it has ended")));
        state.map(drop).context("cannot write the trace")
    }
}

/// A run that ends early still leaves a whole file.
impl Drop for Trace {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
