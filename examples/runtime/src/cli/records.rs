//! Which pack each source gave, as kept in `$PI2_HOME/sources`.
//!
//! A pack is named by its id, which takes reading the whole source. A record saves that while the
//! source is unchanged. It also shows when a pack has been superseded, and can be removed.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::prune;
use crate::convert::REVISION;
use crate::disk;

/// One pack that one request gave. Several requests may share a pack.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    /// A hash of the model's name and the conversion options.
    pub request: u64,
    /// A hash of the state that its files were in, unless they were too new for that to be trusted.
    pub state: Option<u64>,
    /// The [`REVISION`] of the program that made the pack.
    pub revision: u32,
    /// The path and size of each file of weights or of calibration text.
    pub inputs: Vec<(String, u64)>,
    /// The pack's name in `$PI2_HOME/packs`.
    pub pack: String,
}

impl Record {
    /// Whether each input is still there, with a size that `accepts` beside the recorded one. If one
    /// has been deleted or unmounted, the pack may be the only copy of it.
    fn has_inputs(&self, accepts: impl Fn(u64, u64) -> bool) -> bool {
        self.inputs
            .iter()
            .all(|(path, size)| fs::metadata(path).is_ok_and(|it| accepts(it.len(), *size)))
    }
}

/// The records in one cache folder.
pub(super) struct Records<'a> {
    pub home: &'a Path,
}

impl Records<'_> {
    fn all(&self) -> impl Iterator<Item = (PathBuf, Record)> + use<> {
        let files = disk::entries(&self.home.join("sources")).filter(|it| it.1.ends_with(".json"));
        files.filter_map(|(path, _)| {
            let record = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
            Some((path, record))
        })
    }

    /// The name of the pack that `request` gave while its files were in `state`.
    pub fn find(&self, request: u64, state: u64) -> Option<String> {
        let matches = |it: &Record| (it.request, it.state) == (request, Some(state));
        self.all().map(|(_, record)| record).find(matches).map(|record| record.pack)
    }

    /// Without the record, or with a part of it, the next run only reads the source again.
    pub fn save(&self, record: &Record) {
        let folder = self.home.join("sources");
        let path = folder.join(format!("{:016x}-{}.json", record.request, record.pack));
        let _ =
            fs::create_dir_all(folder).and_then(|()| fs::write(path, serde_json::to_vec(record)?));
    }

    /// Removes the packs that `request` gave before its `current` one, if it needs one, and those of
    /// earlier revisions that could be made again. One that is in use is left for a later call.
    pub fn remove_superseded(&self, request: u64, current: Option<&str>) {
        let is_superseded = |record: &Record| match record.request == request {
            // A newer program may share the folder.
            _ if record.revision > REVISION => false,
            true => Some(&*record.pack) != current && record.has_inputs(|_, _| true),
            // Nothing has shown that this source is whole.
            false => record.revision < REVISION && record.has_inputs(|now, then| now == then),
        };
        let (superseded, kept): (Vec<_>, Vec<_>) = self.all().partition(|it| is_superseded(&it.1));
        for (path, Record { pack, .. }) in superseded {
            let is_needed = Some(&*pack) == current || kept.iter().any(|it| it.1.pack == pack);
            if is_needed || prune::pack(&self.home.join("packs"), &pack) {
                let _ = fs::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    struct Home(TempDir);

    impl Home {
        fn new() -> Self {
            let home = Self(tempfile::tempdir().unwrap());
            fs::create_dir(home.0.path().join("packs")).unwrap();
            home
        }

        fn records(&self) -> Records<'_> {
            Records { home: self.0.path() }
        }

        fn pack(&self, id: u64) -> PathBuf {
            self.0.path().join("packs").join(name(id))
        }

        fn source(&self, request: u64) -> PathBuf {
            self.0.path().join(format!("{request}.gguf"))
        }

        /// Has `request` give the pack `id`.
        fn add(&self, request: u64, id: u64, revision: u32) {
            fs::write(self.pack(id), "pack").unwrap();
            fs::write(self.source(request), "weights").unwrap();
            let inputs = vec![(self.source(request).display().to_string(), 7)];
            let (state, pack) = (Some(id), name(id));
            self.records().save(&Record { request, state, revision, inputs, pack });
        }

        /// The packs that are left once `request` has given `current`.
        fn settle(&self, request: u64, current: u64) -> Vec<u64> {
            self.records().remove_superseded(request, Some(&name(current)));
            (0..9).filter(|&id| self.pack(id).exists()).collect()
        }
    }

    fn name(id: u64) -> String {
        format!("model-q4-{id:016x}.pi2")
    }

    #[test]
    fn a_superseded_pack_goes_once_nothing_holds_or_needs_it() {
        let home = Home::new();
        for (request, id) in [(0, 1), (0, 2), (0, 3), (0, 4), (1, 2)] {
            home.add(request, id, REVISION);
        }
        fs::write(home.pack(5), "a pack that no record names").unwrap();
        let held = disk::hold(&home.pack(3)).unwrap();
        assert_eq!(home.settle(0, 4), [2, 3, 4, 5]);
        drop(held);
        assert_eq!(home.settle(0, 4), [2, 4, 5]);
        assert_eq!(home.records().all().count(), 2);
        assert_eq!([4, 1].map(|state| home.records().find(0, state)), [Some(name(4)), None]);
    }

    #[test]
    fn a_pack_whose_own_files_are_gone_is_not_superseded() {
        let home = Home::new();
        home.add(0, 1, REVISION);
        fs::remove_file(home.source(0)).unwrap();
        assert_eq!(home.settle(0, 2), [1]);
        fs::write(home.source(0), "other weights").unwrap();
        assert!(home.settle(0, 2).is_empty());
    }

    #[test]
    fn an_earlier_revisions_pack_goes_only_while_its_source_is_there() {
        let home = Home::new();
        home.add(0, 0, REVISION);
        home.add(0, 4, REVISION + 1);
        (1..4).for_each(|request| home.add(request, request, REVISION - 1));
        fs::remove_file(home.source(2)).unwrap();
        fs::write(home.source(3), "cut").unwrap();
        assert_eq!(home.settle(0, 0), [0, 2, 3, 4]);
        fs::write(home.source(2), "weights").unwrap();
        assert_eq!(home.settle(0, 0), [0, 3, 4]);
    }
}
