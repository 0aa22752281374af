//! Finds the files that a model's experts lie in.
//!
//! llama.cpp has a model's files open while it loads them, so they are among the process's. If just
//! one has a tensor of the right name, type and size, that is the one. Whatever llama.cpp does load
//! is compared with the file, which decides between several, and catches a model from elsewhere.

use std::ffi::CString;
use std::fs::{self, File, Metadata};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use pi2_sched::io::{Backend, Chain, FileStorage};

use crate::ffi::{self, Stack};

pub type Storage = Chain<Vec<FileStorage>>;

/// The page cache drops only whole folios, and none is larger than this.
const FOLIO: u64 = 4 << 20;

pub struct Files {
    files: Vec<Gguf>,
    stacks: Vec<Located>,
    /// Whether llama.cpp has loaded all that it was left to.
    is_confirmed: bool,
    was_mapped: bool,
}

struct Gguf {
    file: File,
    path: PathBuf,
    metadata: Metadata,
}

struct Located {
    name: String,
    bytes: u64,
    /// The files that may hold it, each with its offset there.
    places: Vec<(usize, u64)>,
}

impl Files {
    pub fn find(stacks: &[Stack]) -> Result<Self> {
        let files = open_ggufs().context("cannot list the open files")?;
        let located =
            |it: &Stack| Located { name: it.name(), bytes: it.shape.bytes(), places: vec![] };
        let mut found: Vec<_> = stacks.iter().map(located).collect();
        for (index, gguf) in files.iter().enumerate() {
            let offsets = ffi::find_stacks(&CString::new(link(gguf.file.as_raw_fd()))?, stacks);
            for (stack, offset) in found.iter_mut().zip(offsets) {
                stack.places.extend(offset.map(|offset| (index, offset)));
            }
        }
        if let Some(stack) = found.iter().find(|it| it.places.is_empty()) {
            bail!("no open GGUF file holds {}", stack.name);
        }
        Ok(Self { files, stacks: found, is_confirmed: false, was_mapped: false })
    }

    pub fn is_ambiguous(&self) -> bool {
        self.stacks.iter().any(|it| it.places.len() > 1)
    }

    /// Rules out the files that do not have `bytes` at `offset` in a stack.
    pub fn compare(&mut self, stack: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        const STEP: usize = 1 << 20;
        let (stack, mut buffer) = (&mut self.stacks[stack], vec![0; STEP]);
        stack.places.retain(|&(file, start)| {
            let (file, start) = (&self.files[file].file, start + offset);
            let is_same = bytes.chunks(STEP).zip((start..).step_by(STEP)).all(|(expected, at)| {
                let found = &mut buffer[..expected.len()];
                file.read_exact_at(found, at).is_ok() && found == expected
            });
            evict(file, start, bytes.len() as u64);
            is_same
        });
        self.check_places()
    }

    pub fn confirm(&mut self) {
        self.is_confirmed = true;
        self.stacks.iter_mut().for_each(|it| it.places.truncate(1));
        // Other models' files are let go.
        let (used, mut indices): (Vec<_>, _) = (self.used().collect(), 0..);
        self.files.retain(|_| indices.next().is_some_and(|file| used.contains(&file)));
        for (file, _) in self.stacks.iter_mut().flat_map(|it| &mut it.places) {
            *file = used.partition_point(|it| it < file);
        }
        self.evict();
    }

    /// Fails if no file is left that may hold one of the stacks.
    fn check_places(&self) -> Result<()> {
        if let Some(stack) = self.stacks.iter().find(|it| it.places.is_empty()) {
            bail!("{} cannot be read, or is not in the file as llama.cpp has it", stack.name);
        }
        Ok(())
    }

    /// Fails unless the files are known to be the model's.
    pub fn check(&self) -> Result<()> {
        self.check_places()?;
        ensure!(self.is_confirmed, "llama.cpp has not loaded the model");
        Ok(())
    }

    pub fn read(&mut self, stack: usize, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.check()?;
        let (file, start) = self.stacks[stack].places[0];
        let gguf = &self.files[file];
        let outcome = gguf.file.read_exact_at(bytes, start + offset).map_err(Into::into);
        evict(&gguf.file, start + offset, bytes.len() as u64);
        outcome.and_then(|()| gguf.check()).inspect_err(|_| self.stacks[stack].places.clear())
    }

    /// Opens them for the engine, and says where each stack lies in that storage.
    pub fn open(&self) -> Result<(Storage, Vec<u64>)> {
        self.check_places()?;
        let used: Vec<_> = self.used().collect();
        let links = used.iter().map(|&file| link(self.files[file].file.as_raw_fd()));
        let storage = Chain::open(links, Backend::Auto)?;
        // From here on the engine notices a change.
        used.iter().try_for_each(|&file| self.files[file].check())?;
        let offsets = self.stacks.iter().map(|stack| {
            let (file, offset) = stack.places[0];
            Some(storage.range(used.binary_search(&file).ok()?)?.start + offset)
        });
        let offsets = offsets.collect::<Option<_>>().context("a file is missing")?;
        Ok((storage, offsets))
    }

    fn used(&self) -> impl Iterator<Item = usize> {
        (0..self.files.len()).filter(|&file| self.ranges(file).next().is_some())
    }

    /// The start and length of each stack in `file`.
    fn ranges(&self, file: usize) -> impl Iterator<Item = (u64, u64)> {
        self.stacks.iter().filter_map(move |stack| {
            stack.places.first().filter(|it| it.0 == file).map(|it| (it.1, stack.bytes))
        })
    }

    /// The path of a part of the storage.
    pub fn path(&self, part: usize) -> String {
        let path = self.used().nth(part).map(|file| self.files[file].path.display().to_string());
        path.unwrap_or_else(|| "the model".into())
    }

    /// The bytes of llama.cpp's own weights, if it maps the files. The system counts their pages as
    /// available, yet every token needs them.
    pub fn mapped_bytes(&self) -> Option<u64> {
        let others = |file: usize| {
            self.files[file].metadata.len().saturating_sub(self.ranges(file).map(|it| it.1).sum())
        };
        self.was_mapped.then(|| self.used().map(others).sum())
    }

    /// Drops the experts from the page cache, where llama.cpp's mapping or read-ahead put them.
    pub fn evict(&mut self) {
        let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
        for file in self.used().collect::<Vec<_>>() {
            let gguf = &self.files[file];
            // Mapped pages would stay. Those that llama.cpp needs come back from the page cache.
            for (start, end) in maps.lines().filter_map(|line| gguf.mapping(line)) {
                // SAFETY: the contents of a shared mapping of a file do not change by this.
                unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_DONTNEED) };
                self.was_mapped = true;
            }
            self.ranges(file).for_each(|(start, bytes)| evict(&gguf.file, start, bytes));
        }
    }
}

impl Gguf {
    fn check(&self) -> Result<()> {
        let (now, then) = (self.file.metadata()?, &self.metadata);
        let is_same = now.len() == then.len() && now.modified()? == then.modified()?;
        ensure!(is_same, "{} has changed since it was loaded", self.path.display());
        Ok(())
    }

    /// The addresses in a line of /proc/self/maps, if they are a shared, read-only view of this.
    fn mapping(&self, line: &str) -> Option<(usize, usize)> {
        let (addresses, rest) = line.split_once(" r--s ")?;
        let (start, end) = addresses.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).ok();
        address(start).zip(address(end)).filter(|_| rest.ends_with(&*self.path.to_string_lossy()))
    }
}

/// A path that names the open file itself, even after a rename.
fn link(descriptor: RawFd) -> String {
    format!("/proc/self/fd/{descriptor}")
}

fn evict(file: &File, start: u64, bytes: u64) {
    let (start, end) = (start / FOLIO * FOLIO, (start + bytes).next_multiple_of(FOLIO));
    let (start, bytes) = (start as libc::off_t, (end - start) as libc::off_t);
    // SAFETY: advice touches none of our memory.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), start, bytes, libc::POSIX_FADV_DONTNEED) };
}

/// Each GGUF file that the process has open, once.
fn open_ggufs() -> Result<Vec<Gguf>> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let descriptors: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    let mut files = Vec::<Gguf>::new();
    for descriptor in descriptors.into_iter().filter(|&it| is_gguf(it)) {
        // Another thread may have closed it since.
        let Ok(file) = File::open(link(descriptor)) else { continue };
        let (metadata, path) = (file.metadata()?, fs::read_link(link(file.as_raw_fd()))?);
        let identity = |it: &Metadata| (it.dev(), it.ino());
        if files.iter().all(|it| identity(&it.metadata) != identity(&metadata)) {
            files.push(Gguf { file, path, metadata });
        }
    }
    Ok(files)
}

/// It reads through the descriptor itself: closing another would drop the program's locks on the file.
fn is_gguf(descriptor: RawFd) -> bool {
    /// The file may be open for direct reads.
    #[repr(align(4096))]
    struct Block([u8; 4096]);
    let mut block = Block([0; _]);
    if fs::metadata(link(descriptor)).is_ok_and(|it| it.is_file() && it.len() > 0) {
        // SAFETY: the block has that size, and the file's position does not move.
        unsafe { libc::pread(descriptor, block.0.as_mut_ptr().cast(), block.0.len(), 0) };
    }
    block.0.starts_with(b"GGUF")
}
