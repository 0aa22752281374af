//! Opening several files as one storage.

use core::fmt;
use std::path::{Path, PathBuf};
use std::vec::Vec;

use crate::{Backend, Chain, Error, FileStorage};

/// Why [`Chain::open`] failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpenError {
    /// The file at fault, if it was one file.
    pub path: Option<PathBuf>,
    /// What went wrong.
    pub error: Error,
}

impl Chain<Vec<FileStorage>> {
    /// Opens each of `paths` as [`FileStorage::open`] does, and chains them in order.
    ///
    /// # Errors
    ///
    /// As `FileStorage::open`, with the path, or as [`Chain::new`].
    pub fn open(
        paths: impl IntoIterator<Item: AsRef<Path>>,
        backend: Backend,
    ) -> Result<Self, OpenError> {
        let files = paths.into_iter().map(|path| {
            FileStorage::open(&path, backend)
                .map_err(|error| OpenError { path: Some(path.as_ref().into()), error })
        });
        Self::new(files.collect::<Result<_, _>>()?).map_err(|error| OpenError { path: None, error })
    }
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "{}: {}", path.display(), self.error),
            None => self.error.fmt(f),
        }
    }
}

impl core::error::Error for OpenError {}
