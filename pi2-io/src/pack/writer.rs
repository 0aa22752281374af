//! Writing a pack in one pass.

use std::collections::BTreeMap;
use std::io::{self, Seek, SeekFrom, Write};
use std::{fmt, fs::File, path::Path, vec::Vec};

use super::format::{
    self, Checksummer, Content, ENTRY, HEADER, Header, MAX_ENTRIES, PAGE, PAGE_ENTRIES, checksum,
};
use super::{Entry, Records, Section, Tag, output::Temporary, records::Layout};
use crate::Error;

const BUFFER: usize = 1 << 20;
const SECTION_ALIGNMENT: u64 = 64;
const UNFINISHED: Error =
    Error::Invalid("a section or table was left unfinished; call its `finish`");

/// Writes a pack, in constant memory apart from the directory. The same calls give the same bytes.
///
/// Once a write has failed, or a section or table has been dropped unfinished, every later call
/// fails too, so a pack cannot be finished with something missing.
///
/// ```
/// use std::io::Cursor;
/// use pi2_io::{Pack, PackWriter, Reader, SliceStorage, Tag};
///
/// let mut writer = PackWriter::new(Cursor::new(Vec::new()), 7);
/// writer.section(Tag(*b"name"), 0, b"tiny")?;
/// let image = writer.finish()?.into_inner();
///
/// let mut pack = Pack::open(Reader::with_capacity(SliceStorage::new(image), 4096)?)?;
/// let name = pack.section(Tag(*b"name"), 0)?.expect("it was just written");
/// assert_eq!(pack.read_to_vec(&name)?, b"tiny");
/// # Ok::<(), pi2_io::Error>(())
/// ```
pub struct PackWriter<W: Write + Seek = File> {
    out: W,
    /// After `out`, so that the file is closed before it is removed.
    temporary: Option<Temporary>,
    id: u64,
    block: u32,
    /// The pack's size so far, the last `buffer.len()` bytes of which have not gone to `out`.
    position: u64,
    buffer: Vec<u8>,
    entries: BTreeMap<u64, [u8; ENTRY]>,
    failure: Option<Error>,
    entry_is_open: bool,
}

impl PackWriter {
    /// Begins a pack that will appear at `path` only when [`finish`](Self::finish) succeeds.
    ///
    /// Until then it has a unique name in the same folder, which is removed if the writer is
    /// dropped. Such files left there by killed writers are removed now. What is written is synced
    /// and dropped from the page cache as it goes.
    ///
    /// `id` seeds every checksum, so that bytes of another pack fail them. Derive it from whatever
    /// determines the contents.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if the file cannot be created, or `path` is a folder or a special file.
    pub fn create(path: impl AsRef<Path>, id: u64) -> Result<Self, Error> {
        let (temporary, file) =
            Temporary::create(path.as_ref()).map_err(Error::io("create the pack"))?;
        Ok(Self { temporary: Some(temporary), ..Self::new(file, id) })
    }

    /// The name that the file has until it is finished, for a program that removes it on a signal.
    pub fn temporary_path(&self) -> Option<&Path> {
        self.temporary.as_ref()?.path()
    }
}

impl<W: Write + Seek> PackWriter<W> {
    /// Begins a pack at the current position of `out`, such as a `Cursor<Vec<u8>>`. For `id`, see
    /// [`create`](PackWriter::create).
    pub fn new(out: W, id: u64) -> Self {
        Self {
            out,
            temporary: None,
            id,
            block: 4096,
            // The header is written last, so an unfinished pack has no signature.
            position: HEADER as u64,
            buffer: std::vec![0; HEADER],
            entries: BTreeMap::new(),
            failure: None,
            entry_is_open: false,
        }
    }

    /// Sets the block size of the tables begun after this. The default is 4096.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless it is a power of two from 64 bytes to 16 MiB.
    pub fn set_block_size(&mut self, bytes: usize) -> Result<(), Error> {
        let block = u32::try_from(bytes).ok().filter(|&block| Layout::is_block(block));
        self.block = block
            .ok_or(Error::Invalid("a block size must be a power of two from 64 bytes to 16 MiB"))?;
        Ok(())
    }

    /// The bytes written so far.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Adds a section.
    ///
    /// # Errors
    ///
    /// As [`begin_section`](Self::begin_section).
    pub fn section(&mut self, tag: Tag, index: u32, bytes: &[u8]) -> Result<(), Error> {
        let mut section = self.begin_section(tag, index)?;
        section.push(bytes)?;
        section.finish()
    }

    /// Begins a section that is written in pieces.
    ///
    /// # Errors
    ///
    /// [`Error::Duplicate`] if the key is taken, [`Error::Invalid`] past 1,048,576 entries, or if
    /// writing fails or has failed.
    pub fn begin_section(&mut self, tag: Tag, index: u32) -> Result<SectionWriter<'_, W>, Error> {
        let offset = self.begin(tag, index, SECTION_ALIGNMENT)?;
        let section = Section { id: self.id, tag, index, offset, len: 0, checksum: 0 };
        Ok(SectionWriter { sum: Checksummer::new(self.id, offset), pack: self, section })
    }

    /// Begins a table of records of `record_bytes` each, of which the head holds at least
    /// `head_bytes`. With `head_bytes` equal to `record_bytes`, records are never split.
    ///
    /// # Errors
    ///
    /// As [`begin_section`](Self::begin_section), or [`Error::Invalid`] unless `record_bytes` is from
    /// 1 byte to 1 GiB and no less than `head_bytes`.
    pub fn records(
        &mut self,
        tag: Tag,
        index: u32,
        record_bytes: usize,
        head_bytes: usize,
    ) -> Result<RecordsWriter<'_, W>, Error> {
        let [payload, head] =
            [record_bytes, head_bytes].map(|n| u32::try_from(n).unwrap_or(u32::MAX));
        let layout = Layout::new(self.block, payload, head).ok_or(Error::Invalid(
            "a record must have from 1 byte to 1 GiB, and no fewer than its head",
        ))?;
        let offset = self.begin(tag, index, self.block.into())?;
        let records = Records { id: self.id, tag, index, offset, count: 0, layout };
        Ok(RecordsWriter { pack: self, records })
    }

    /// Writes the directory and the header, and returns the output, positioned after the pack. A
    /// pack from [`create`](PackWriter::create) is synced and renamed into place.
    ///
    /// # Errors
    ///
    /// If writing fails or has failed. Whatever was at the path is then untouched.
    pub fn finish(mut self) -> Result<W, Error> {
        self.check()?;
        let directory = self.pad_to(self.position.next_multiple_of(PAGE as u64))?;
        let entries: Vec<_> = core::mem::take(&mut self.entries).into_values().collect();
        for entries in entries.chunks(PAGE_ENTRIES) {
            let mut page = [0; PAGE];
            page[..entries.len() * ENTRY].copy_from_slice(entries.as_flattened());
            format::seal(self.id, self.position, &mut page);
            self.put(&page)?;
        }
        let header = Header { id: self.id, size: self.position, directory, entries: entries.len() };
        self.write_header(&header).map_err(Error::io("write the pack"))?;
        if let Some(temporary) = &mut self.temporary {
            temporary.commit().map_err(Error::io("save the pack"))?;
        }
        Ok(self.out)
    }

    fn write_header(&mut self, header: &Header) -> io::Result<()> {
        self.drain()?;
        let end = self.out.stream_position()?;
        self.out.seek(SeekFrom::Current(-(header.size as i64)))?;
        self.out.write_all(&header.encode())?;
        self.out.seek(SeekFrom::Start(end))?;
        self.out.flush()
    }

    fn check(&self) -> Result<(), Error> {
        self.failure.or(self.entry_is_open.then_some(UNFINISHED)).map_or(Ok(()), Err)
    }

    fn begin(&mut self, tag: Tag, index: u32, alignment: u64) -> Result<u64, Error> {
        self.check()?;
        if self.entries.contains_key(&format::key(tag, index)) {
            return Err(Error::Duplicate(tag, index));
        }
        if self.entries.len() == MAX_ENTRIES {
            return Err(Error::Invalid("a pack holds at most 1,048,576 sections and tables"));
        }
        self.entry_is_open = true;
        self.pad_to(self.position.next_multiple_of(alignment))
    }

    fn end(&mut self, tag: Tag, index: u32, offset: u64, content: Content) -> Result<(), Error> {
        let entry = Entry { tag, index, offset, len: self.position - offset, content };
        self.entries.insert(format::key(tag, index), entry.encode());
        self.entry_is_open = false;
        self.check()
    }

    fn pad_to(&mut self, position: u64) -> Result<u64, Error> {
        static ZEROS: [u8; 4096] = [0; 4096];
        while self.position < position {
            self.put(&ZEROS[..ZEROS.len().min((position - self.position) as usize)])?;
        }
        Ok(position)
    }

    fn put(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while self.failure.is_none()
            && let Some(part) = bytes.split_off(..bytes.len().min(BUFFER - self.buffer.len()))
            && !part.is_empty()
        {
            self.buffer.extend_from_slice(part);
            self.position += part.len() as u64;
            if self.buffer.len() == BUFFER {
                self.failure = self.drain().map_err(Error::io("write the pack")).err();
            }
        }
        self.failure.map_or(Ok(()), Err)
    }

    fn drain(&mut self) -> io::Result<()> {
        self.out.write_all(&self.buffer)?;
        self.buffer.clear();
        self.temporary.as_mut().map_or(Ok(()), |file| file.write_behind(self.position))
    }
}

/// A section being written, from [`PackWriter::begin_section`]. It is also an [`io::Write`].
#[must_use = "the section must be finished"]
pub struct SectionWriter<'a, W: Write + Seek = File> {
    pack: &'a mut PackWriter<W>,
    section: Section,
    sum: Checksummer,
}

impl<W: Write + Seek> SectionWriter<'_, W> {
    /// Appends bytes.
    ///
    /// # Errors
    ///
    /// If writing fails or has failed.
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), Error> {
        // In pieces, so that the copy finds each in the processor's cache.
        bytes.chunks(128 << 10).try_for_each(|piece| {
            self.sum.update(piece);
            self.pack.put(piece)
        })
    }

    /// Enters the section in the directory.
    ///
    /// # Errors
    ///
    /// If writing has failed.
    pub fn finish(self) -> Result<(), Error> {
        let Section { tag, index, offset, .. } = self.section;
        let section = Section { checksum: self.sum.finish(), ..self.section };
        self.pack.end(tag, index, offset, Content::Section(section))
    }
}

impl<W: Write + Seek> Write for SectionWriter<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A table being written, from [`PackWriter::records`].
#[must_use = "the table must be finished"]
pub struct RecordsWriter<'a, W: Write + Seek = File> {
    pack: &'a mut PackWriter<W>,
    records: Records,
}

impl<W: Write + Seek> RecordsWriter<'_, W> {
    /// Appends one record.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `payload` is not of the table's record size or the table has 2³² − 1
    /// records already, or if writing fails or has failed.
    pub fn push(&mut self, payload: &[u8]) -> Result<(), Error> {
        let Self { pack, records } = self;
        if payload.len() != records.record_bytes() {
            return Err(Error::Invalid(
                "every record must have the size that its table was begun with",
            ));
        }
        let i = records.count();
        records.count =
            records.count.checked_add(1).ok_or(Error::Invalid("a table has too many records"))?;
        let (head, tail) = payload.split_at(records.head_bytes());
        let start = pack.pad_to(records.range(i).start)?;
        pack.put(&checksum(records.id, start, head).to_le_bytes())?;
        pack.put(payload)?;
        if records.is_split() {
            pack.put(&checksum(records.id, records.tail_range(i).start, tail).to_le_bytes())?;
        }
        Ok(())
    }

    /// Enters the table in the directory.
    ///
    /// # Errors
    ///
    /// If writing fails or has failed.
    pub fn finish(self) -> Result<(), Error> {
        let Records { tag, index, offset, count, layout, .. } = self.records;
        self.pack.pad_to(offset + layout.table_bytes(count))?;
        self.pack.end(tag, index, offset, Content::Records(self.records))
    }
}

impl<W: Write + Seek> fmt::Debug for PackWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PackWriter")
            .field("id", &self.id)
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}

impl<W: Write + Seek> fmt::Debug for SectionWriter<'_, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SectionWriter").field(&self.section.tag).field(&self.section.index).finish()
    }
}

impl<W: Write + Seek> fmt::Debug for RecordsWriter<'_, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecordsWriter").field(&self.records).finish()
    }
}
