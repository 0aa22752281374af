//! Removing what is of no more use from `$PI2_HOME`.
//!
//! Only regular files with names of pi2's own forms go, and no pack that a process has locked. A file
//! that cannot be removed is left for the next command, so nothing here is an error.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pi2_io::{Backend, Pack};
use pi2_sched::qnn;

use super::note;
use crate::disk::{self, DAY};
use crate::size::Size;

/// A compiled graph does not say which model it is for, so it goes when it has not been used for
/// this long. It can always be compiled again.
const GRAPH_LIFE: Duration = DAY.saturating_mul(30);

/// Splits a name of the form `START-HASH.pi2`.
fn split(name: &str) -> Option<(&str, u64)> {
    let (start, hash) = name.strip_suffix(".pi2")?.rsplit_once('-')?;
    let is_plain = hash.len() == 16 && !start.contains(['/', '\\', ':']);
    u64::from_str_radix(hash, 16).ok().filter(|_| is_plain).map(|hash| (start, hash))
}

/// Removes the superseded pack `name` from `folder`. Returns false if that is still to be done.
pub(super) fn pack(folder: &Path, name: &str) -> bool {
    let path = folder.join(name);
    let found = path.symlink_metadata().ok().filter(|it| it.is_file());
    let Some(found) = found.filter(|_| split(name).is_some()) else { return true };
    let removed = disk::remove_unless_held(&path);
    if removed {
        disk::remove_unless_held(&path.with_extension("lock"));
        note(format!("removed {} ({}), which is out of date", path.display(), Size(found.len())));
    }
    removed
}

/// Removes the packs in `folder` that the first release made of a source, given its
/// [`stem`](super::first_use::stem) and when its weights were last `modified`. The `current`
/// pack is not opened.
///
/// Those have no record, but the hash in the name of each is its id XOR that time in nanoseconds.
pub(super) fn unrecorded_packs(
    folder: &Path,
    stem: &str,
    modified: SystemTime,
    current: Option<&str>,
) {
    // Whole seconds may be another source's too.
    let time = modified.duration_since(UNIX_EPOCH).ok().filter(|it| it.subsec_nanos() != 0);
    let Some(time) = time else { return };
    for (path, name) in disk::entries(folder).filter(|(_, name)| Some(&**name) != current) {
        if let Some((start, hash)) = split(&name)
            && matches!(start.strip_prefix(stem), Some("-q4" | "-q8"))
            && path.is_file()
            && Pack::open_file(&path, Backend::Buffered)
                .is_ok_and(|pack| pack.id() ^ hash == time.as_nanos() as u64)
        {
            pack(folder, &name);
        }
    }
}

/// Removes what killed processes left in `home`, and the graphs that are no longer used.
pub(super) fn leftovers(home: &Path) {
    for folder in [home.to_owned(), home.join("packs")] {
        disk::clear_scratch(&folder);
        if disk::entries(&folder).any(|(_, name)| name.ends_with(".partial")) {
            disk::clear_beside(&folder.join("any"));
        }
    }
    qnn::clear_cache(home.join("graphs"), GRAPH_LIFE);
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File, FileTimes};

    use super::*;

    #[test]
    fn leftovers_go_and_other_files_stay() {
        let home = tempfile::tempdir().unwrap();
        // A name, the days since it was written and read, and whether it stays.
        let files = [
            ("graphs/old-soc-57/1x64-0123456789abcdef.bin", [40, 31], false),
            ("graphs/new-soc-57/1x64-0123456789abcdef.bin", [40, 29], true),
            ("graphs/new-soc-57/2x64-0123456789abcdef.bin", [0, 0], true),
            ("graphs/new-soc-57/4x64-0123456789abcdef.77.part", [2, 2], false),
            ("graphs/new-soc-57/4x64-0123456789abcdef.78-0", [0, 0], true),
            ("graphs/new-soc-57/4x64-0123456789abcdef.79-3", [2, 2], false),
            ("graphs/new-soc-57/4x64-0123456789abcdef.bin.mine", [40, 40], true),
            ("graphs/new-soc-57/4x64-0123456789abcdef.1", [40, 40], true),
            ("graphs/new-soc-57/backup-0123456789abcdef.bin", [40, 40], true),
            ("graphs/new-soc-57/notes.bin", [40, 40], true),
            ("graphs/mine/1x64-0123456789abcdef.bin", [40, 40], true),
            (".pi2-scratch-abcdef", [2, 2], false),
            ("packs/.pi2-scratch-abcdef", [0, 0], true),
            ("packs/pi2-0123456789abcdef.partial", [0, 0], false),
            ("packs/mine.partial", [40, 40], true),
            ("packs/model-q4-0123456789abcdef.pi2", [400, 400], true),
        ];
        for (name, days, _) in files {
            let (path, [written, read]) =
                (home.path().join(name), days.map(|days: u32| SystemTime::now() - DAY * days));
            fs::create_dir_all(disk::folder_of(&path)).unwrap();
            let times = FileTimes::new().set_modified(written).set_accessed(read);
            File::create(path).unwrap().set_times(times).unwrap();
        }
        let being_written = disk::partial(&home.path().join("packs/any")).unwrap();
        leftovers(home.path());
        for (name, _, stays) in files {
            assert_eq!(home.path().join(name).exists(), stays, "{name}");
        }
        assert!(being_written.path().exists() && !home.path().join("graphs/old-soc-57").exists());
    }

    #[test]
    fn only_a_name_that_pi2_gives_is_removed() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("packs");
        fs::create_dir(&folder).unwrap();
        for name in ["mine.pi2", "../m-q4-0123456789abcdef.pi2", "m-q4-0123456789abcdef.gguf"] {
            fs::write(folder.join(name), "mine").unwrap();
            assert!(pack(&folder, name) && folder.join(name).exists(), "{name}");
        }
    }
}
