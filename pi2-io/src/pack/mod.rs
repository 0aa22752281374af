//! The pack: checksummed sections and tables of records, found through a sorted directory.

mod directory;
mod format;
#[cfg(feature = "std")]
mod output;
mod records;
mod retry;
mod verify;
#[cfg(feature = "std")]
mod writer;

use core::fmt;

use directory::Directory;
pub(crate) use format::VERSION;
use format::{Checksummer, Content, HEADER, Header};
pub use format::{Entry, Section, Tag};
pub use records::Records;
use retry::retry;
#[cfg(feature = "std")]
pub use writer::{PackWriter, RecordsWriter, SectionWriter};

use crate::reader::stream::{copy, stream, within};
use crate::{Clock, Error, Reader, Storage};

/// An open pack, and the [`Reader`] that reads it.
///
/// Every method that reads goes through the reader's buffers, however small they are, and fails
/// with [`Error::Busy`] if the caller's own reservations leave none. Bytes that fail their checksum
/// are read twice more before that is reported. On a storage that [lends](Storage::lend) its bytes,
/// no method needs buffers.
pub struct Pack<
    #[cfg(feature = "std")] S: Storage = crate::FileStorage,
    #[cfg(feature = "std")] C: Clock = crate::StdClock,
    #[cfg(not(feature = "std"))] S: Storage,
    #[cfg(not(feature = "std"))] C: Clock,
> {
    reader: Reader<S, C>,
    directory: Directory,
}

#[cfg(feature = "std")]
impl Pack {
    /// Opens a file with 1 MiB of buffers.
    ///
    /// # Errors
    ///
    /// As [`FileStorage::open`](crate::FileStorage::open) and [`open`](Self::open).
    pub fn open_file(
        path: impl AsRef<std::path::Path>,
        backend: crate::Backend,
    ) -> Result<Self, Error> {
        Self::open(Reader::with_capacity(crate::FileStorage::open(path, backend)?, 1 << 20)?)
    }
}

impl<S: Storage, C: Clock> Pack<S, C> {
    /// Reads and checks the header and the directory. The storage may be longer than the pack,
    /// as a partition would be.
    ///
    /// # Errors
    ///
    /// If reading fails, or the bytes are not a whole, sound pack of a known version.
    pub fn open(mut reader: Reader<S, C>) -> Result<Self, Error> {
        let header = read_header(&mut reader)?;
        Ok(Self { directory: Directory::load(&mut reader, header)?, reader })
    }

    /// A pack with no entries, which reads nothing: it stands for storage of another format, such as
    /// a GGUF file, where a pack's reader and `id` are wanted.
    pub fn empty(reader: Reader<S, C>, id: u64) -> Self {
        let header = Header { id, size: reader.size(), directory: reader.size(), entries: 0 };
        Self { directory: Directory::unread(header), reader }
    }

    /// The id that the pack was written with.
    pub fn id(&self) -> u64 {
        self.directory.header.id
    }

    /// The pack's size in bytes.
    pub fn size(&self) -> u64 {
        self.directory.header.size
    }

    /// The reader.
    pub fn reader(&self) -> &Reader<S, C> {
        &self.reader
    }

    /// The reader, to fetch [`Records`] through.
    pub fn reader_mut(&mut self) -> &mut Reader<S, C> {
        &mut self.reader
    }

    /// Finds a section.
    ///
    /// # Errors
    ///
    /// [`Error::WrongKind`] if the key names a table, or if the directory cannot be read.
    pub fn section(&mut self, tag: Tag, index: u32) -> Result<Option<Section>, Error> {
        self.find(tag, index)?
            .map(|entry| entry.section().ok_or(Error::WrongKind(tag, index)))
            .transpose()
    }

    /// Finds a table of records.
    ///
    /// # Errors
    ///
    /// [`Error::WrongKind`] if the key names a section, or if the directory cannot be read.
    pub fn records(&mut self, tag: Tag, index: u32) -> Result<Option<Records>, Error> {
        self.find(tag, index)?
            .map(|entry| entry.records().ok_or(Error::WrongKind(tag, index)))
            .transpose()
    }

    fn find(&mut self, tag: Tag, index: u32) -> Result<Option<Entry>, Error> {
        let entry = self.directory.find(&mut self.reader, format::key(tag, index))?;
        Ok(entry.filter(|entry| entry.content != Content::Unknown))
    }

    /// Lists the directory, sorted by tag and then index. An item is an error if its page of the
    /// directory can no longer be read.
    pub fn entries(&mut self) -> impl ExactSizeIterator<Item = Result<Entry, Error>> {
        (0..self.directory.header.entries).map(|at| self.directory.get(&mut self.reader, at))
    }

    /// Reads a section into the start of `out`, and verifies it.
    ///
    /// # Errors
    ///
    /// [`Error::TooSmall`] if `out` is shorter than the section, [`Error::Checksum`] if the section
    /// is damaged, or if reading fails. What `out` then holds must not be used.
    pub fn read(&mut self, section: &Section, out: &mut [u8]) -> Result<(), Error> {
        let (needed, given) = (section.len(), out.len() as u64);
        if given < needed {
            return Err(Error::TooSmall { what: "the output for a section", needed, given });
        }
        retry(|| {
            let mut at = 0;
            self.read_with(section, |bytes| {
                out[at..at + bytes.len()].copy_from_slice(bytes);
                at += bytes.len();
                Ok(())
            })
        })
    }

    /// Verifies a section and returns it where it lies, or `None` unless the storage
    /// [lends](Storage::lend) its bytes.
    ///
    /// # Errors
    ///
    /// [`Error::Checksum`] if the section is damaged, and [`Error::OutOfRange`] if it lies past the end.
    pub fn lend(&self, section: &Section) -> Result<Option<&'static [u8]>, Error> {
        let Some(all) = self.reader.lent() else { return Ok(None) };
        let bytes = within(all, section.range())?;
        section.check(format::checksum(section.id, section.offset, bytes))?;
        Ok(Some(bytes))
    }

    /// Reads a section into a new vector, and verifies it. A hostile pack can hold a section as
    /// large as itself, so check [`Section::len`] first where that matters.
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read), or [`Error::Io`] if there is no memory for it.
    #[cfg(feature = "std")]
    pub fn read_to_vec(&mut self, section: &Section) -> Result<std::vec::Vec<u8>, Error> {
        let mut out = std::vec::Vec::new();
        out.try_reserve_exact(usize::try_from(section.len()).unwrap_or(usize::MAX))
            .map_err(|error| Error::io("allocate memory for a section")(error.into()))?;
        retry(|| {
            out.clear();
            self.read_with(section, |bytes| {
                out.extend_from_slice(bytes);
                Ok(())
            })
        })?;
        Ok(out)
    }

    /// Hands a section to `consume` in order, in pieces of any size, reading ahead meanwhile.
    ///
    /// The checksum covers the whole section, so the pieces are unverified until this returns
    /// `Ok`: discard whatever was made from them if it does not. It makes no second attempt.
    ///
    /// # Errors
    ///
    /// The first error of `consume`, [`Error::Checksum`] at the end, or if reading fails.
    pub fn read_with<E: From<Error>>(
        &mut self,
        section: &Section,
        mut consume: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut sum = Checksummer::new(section.id, section.offset);
        stream(&mut self.reader, section.range(), |_, bytes| {
            sum.update(bytes);
            consume(bytes)
        })?;
        Ok(section.check(sum.finish())?)
    }
}

fn read_header<S: Storage, C: Clock>(reader: &mut Reader<S, C>) -> Result<Header, Error> {
    let bytes = &mut [0; HEADER][..reader.size().min(HEADER as u64) as usize];
    retry(|| {
        copy(reader, 0, bytes)?;
        Header::decode(bytes, reader.size())
    })
}

impl<S: Storage, C: Clock> fmt::Debug for Pack<S, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pack")
            .field("header", &self.directory.header)
            .field("reader", &self.reader)
            .finish()
    }
}
