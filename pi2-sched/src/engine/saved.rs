//! Keeping the cache's state in a file, from one run to the next.

use std::path::{Path, PathBuf};
use std::{fs, io};

use pi2_io::{Clock, Storage};

use super::Engine;
use crate::error::Error;

impl<S: Storage, C: Clock> Engine<S, C> {
    /// [Saves](Self::save_cache_state) the cache's state below `home`, such as
    /// [`host::home`](crate::host::home), in a file that is named after the model. It replaces the
    /// last one in a single step.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save_cache_state_in(&self, home: &Path) -> io::Result<()> {
        let mut state = vec![0; self.cache_state_bytes()];
        self.save_cache_state(&mut state).map_err(io::Error::other)?;
        crate::host::replace(&self.state_path(home), &[&state])
    }

    /// [Restores](Self::restore_cache_state) what [`save_cache_state_in`](Self::save_cache_state_in)
    /// kept. A state only saves time, so one that is missing or damaged is passed over.
    ///
    /// # Errors
    /// [`Error::Io`] if the model cannot be read.
    pub fn restore_cache_state_from(&mut self, home: &Path) -> Result<(), Error> {
        match fs::read(self.state_path(home)).map(|state| self.restore_cache_state(&state)) {
            Err(_) | Ok(Err(Error::Invalid(_))) => Ok(()),
            Ok(outcome) => outcome,
        }
    }

    fn state_path(&self, home: &Path) -> PathBuf {
        home.join(format!("experts/{:016x}", self.pack().id()))
    }
}
